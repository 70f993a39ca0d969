"""An explicit variable for what was done to an input. This is exploratory, and not the paper's."""

import copy

import torch
from torch import Tensor, nn

from robnb import training
from robnb.core.arguments import Array, as_tensor, check_labels, whole_number
from robnb.core.seeds import seeded
from robnb.generative.classifier import LatentClassifier, Values, divergence
from robnb.generative.networks import Factor


class Manipulable(LatentClassifier):
    """A frozen copy of `clean`, with one more cause of x: a standard normal manipulation m.

    m has `size` dimensions and an encoder q(m | x). It enters through linear maps without a bias,
    which start at zero. So m = 0 always gives the clean model, and at first so does every m.
    """

    def __init__(self, clean: LatentClassifier, size: int = 32) -> None:
        if type(clean) is not LatentClassifier or not clean.has_density:
            raise ValueError("model must be a LatentClassifier with a density for x")
        super().__init__(
            clean.name, clean.input_shape, clean.classes, clean.samples, estimator=clean.estimator,
            variance=clean.variance, latent=clean.latent, hidden=1, bounded=clean.bounded,
        )  # fmt: skip
        self.encoder = copy.deepcopy(clean.encoder).requires_grad_(False)
        self.factors = copy.deepcopy(clean.factors).requires_grad_(False)
        size, d = whole_number("size", size), torch.Size(clean.input_shape).numel()
        for factor in self.encoder, self.factors["x"]:
            assert isinstance(factor, Factor)
            factor.blocks["m"] = _silent(size, factor.hidden)
        self.direct = _silent(size, d)
        self.inference = Factor({"x": d}, 256, nn.Linear(256, 2 * size))
        self.to(next(clean.parameters()))

    def draw_manipulation(self, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return m from q(m | x), log p(m) / q(m | x), and that ratio's mean, which is -KL."""
        mean, log_scale = self.inference({"x": flat}).chunk(2, -1)
        steady = self.estimator == "mean" and not self.training
        noise = torch.zeros_like(mean) if steady else torch.randn_like(mean)
        m = mean + log_scale.exp() * noise
        log_ratio = log_scale + (noise.square() - m.square()) / 2
        return m, log_ratio.sum(-1), -divergence(mean, log_scale)

    def importance_sample(self, flat: Tensor, y: Tensor, draws: int, **given: Tensor) -> Tensor:
        """Estimate log p(x, y) with one draw of m for each input."""
        m, log_ratio, _ = self.draw_manipulation(flat)
        return super().importance_sample(flat, y, draws, m=m[None, :, None]) + log_ratio[:, None]

    def _decoder_output(self, values: Values) -> Tensor:
        return super()._decoder_output(values) + self.direct(values["m"])


def _silent(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def manipulation_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Minus a lower bound on log p(x, y), or on log p(x) where `y` is -1, for unknown."""
    assert isinstance(model, Manipulable)
    flat, known = model.flatten(x), y >= 0
    m, _, minus_kl = model.draw_manipulation(flat)
    one_hot = torch.eye(model.classes).to(flat)
    labelled = model.elbo({"x": flat[known], "y": one_hot[y[known]], "m": m[known]})
    each_class = model.elbo({"x": flat[~known, None], "y": one_hot[None], "m": m[~known, None]})
    return -(labelled.sum() + each_class.logsumexp(1).sum() + minus_kl.sum()) / len(x)


def tune(
    model: LatentClassifier,
    x: Array,
    y: Array,
    manipulated: Array,
    epochs: int = 10,
    seed: int = 0,
    *,
    size: int = 32,
) -> Manipulable:
    """Return `model` with a manipulation variable, which learns from unlabelled inputs.

    Only the new parts are trained, and `model` is not changed.

    Parameters
    ----------
    x, y
        Clean inputs (count, ...) and their classes (count,).
    manipulated
        Any number of changed inputs, without labels.
    size
        The dimension of the manipulation.

    Examples
    --------
    >>> from robnb import data, generative
    >>> x, y = data.load("digits", count=200)
    >>> model = generative.LatentClassifier("GBZ")
    >>> generative.tune(model, x, y, 1 - x, epochs=1)(x[:2]).shape
    torch.Size([2, 10])
    """
    with seeded(seed, "weights", torch.device("cpu")):
        tuned = Manipulable(model, size)
    parts = [tuned.flatten(as_tensor(part)) for part in (x, manipulated)]
    y = check_labels(as_tensor(y), model.classes)
    inputs = torch.cat(parts).unflatten(1, model.input_shape)
    labels = torch.cat([y, y.new_full(parts[1].shape[:1], -1)])
    recipe = training.Recipe(epochs, mixed_precision=False)
    training.fit(tuned, inputs, labels, recipe, manipulation_loss, seed)
    return tuned
