"""The paper's estimator, written the plain way, as a yardstick and a check on the tuned one."""

import math

import torch
from torch import Tensor
from torch.distributions import Categorical, Normal
from torch.nn import functional

from robnb.generative.classifier import LatentClassifier


def literal_log_joint(model: LatentClassifier, x: Tensor, noise: Tensor) -> Tensor:
    """Estimate log p(x, y) class by class, on tiled inputs. `noise` is (draws, batch, classes, z).

    As in the authors' code, only the encoder is run before the inputs are tiled.
    """
    flat, draws, columns = model.flatten(x), len(noise), []
    features = model.encoder.blocks["x"](model.encoder.trunk(flat))
    for label in range(model.classes):
        labels = torch.full((len(flat),), label, device=flat.device)
        y = functional.one_hot(labels, model.classes).to(flat)
        mean, log_scale = model.encoder.rest(features + model.encoder.blocks["y"](y)).chunk(2, 1)
        q = Normal(mean.repeat(draws, 1), log_scale.exp().repeat(draws, 1), validate_args=False)
        z = q.loc + q.scale * noise[:, :, label].flatten(0, 1)
        values = {"x": flat.repeat(draws, 1), "y": y.repeat(draws, 1), "z": z}
        mean, log_scale = model.prior(values)
        weight = (
            Normal(mean, log_scale.exp(), validate_args=False).log_prob(z) - q.log_prob(z)
        ).sum(1)
        if "y" in model.factors:
            classes = Categorical(logits=model.factors["y"](values), validate_args=False)
            weight = weight + classes.log_prob(labels.repeat(draws))
        else:
            weight = weight - math.log(model.classes)
        if model.has_density:
            pixels = Normal(model.decode(values), math.sqrt(model.variance), validate_args=False)
            weight = weight + pixels.log_prob(values["x"]).sum(1)
        columns.append(weight.view(draws, -1).logsumexp(0) - math.log(draws))
    return torch.stack(columns, 1)
