"""The fusion model: a latent-variable classifier of a frozen network's features."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from robnb import training
from robnb.core.arguments import Array, as_tensor, check_labels
from robnb.core.contract import evaluating, examined
from robnb.core.seeds import seeded
from robnb.generative.classifier import LatentClassifier, default_recipe, variational_loss


class Features(nn.Module):
    """A frozen copy of `network`, whose outputs are flattened, centred and scaled as on `x`.

    All outputs share one scale. One each would blow up those that are almost never active.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, x: Tensor) -> None:
        super().__init__()
        with examined(network, x) as seen:
            self.network = copy.deepcopy(seen.model).requires_grad_(False)
        device, dtype = seen.device, seen.dtype
        self.register_buffer("mean", torch.zeros((), device=device, dtype=dtype))
        self.register_buffer("scale", torch.ones((), device=device, dtype=dtype))
        variance, self.mean = torch.var_mean(self.of(x), 0, correction=0)
        self.scale = variance.mean().sqrt()
        if not 0 < self.scale < torch.inf:
            raise ValueError("features must be finite, and must differ between the inputs of x")

    def forward(self, x: Array) -> Tensor:
        x = x if isinstance(x, Tensor) else as_tensor(x)
        with evaluating(self.network):
            return (self.network(x.to(self.scale, copy=True)).flatten(1) - self.mean) / self.scale

    def of(self, x: Tensor) -> Tensor:
        """Return the features of a whole data set, without gradients."""
        with torch.no_grad():
            return torch.cat([self(part) for part in x.split(500)])


class Fusion(nn.Module):
    """Classifies x by applying `head` to `features(x)`. Gradients pass through both."""

    def __init__(self, features: Features, head: LatentClassifier) -> None:
        super().__init__()
        self.features, self.head, self.has_density = features, head, head.has_density

    def using(self, estimator: str = "shared", samples: int = 10) -> Self:
        """Return a view of this model, with the same weights, that predicts in another way."""
        return type(self)(self.features, self.head.using(estimator, samples))

    def forward(self, x: Array) -> Tensor:
        """Return log p(y | x), of shape (batch, classes)."""
        return self.head(self.features(x))

    def log_joint(self, x: Array, among: Tensor | None = None) -> Tensor:
        """Estimate the joint log-density of the features of x and each class, or those `among`."""
        return self.head.log_joint(self.features(x), among)


def fuse(
    features: nn.Module,
    x: Array,
    y: Array,
    name: str = "GBZ",
    epochs: int = 40,
    seed: int = 0,
    **sizes: Any,
) -> Fusion:
    """Train the latent-variable classifier `name` on what `features` makes of `x`.

    Parameters
    ----------
    features
        Any trained network, usually a classifier without its last layers. It is copied, and never
        changed.
    x, y
        Inputs (count, ...) and their classes (count,). All their features are held in memory.
    **sizes
        Keywords of `LatentClassifier`.

    Returns
    -------
    Fusion
        A classifier of inputs like `x`.

    Examples
    --------
    >>> from robnb import data, generative, models
    >>> x, y = data.load("digits", count=200)
    >>> generative.fuse(models.mlp()[:-1], x, y, epochs=1)(x[:2]).shape
    torch.Size([2, 10])
    """
    x, y = as_tensor(x), as_tensor(y)
    if x.ndim < 2 or len(x) < 2 or y.shape != x.shape[:1]:
        raise ValueError("x must be a batch of two inputs or more, with a label for each in y")
    frozen, sizes = Features(features, x), {"classes": int(y.max()) + 1} | sizes
    with seeded(seed, "weights", torch.device("cpu")):
        head = LatentClassifier(name, frozen.mean.shape, bounded=False, **sizes).to(frozen.scale)
    rate = 3e-3 * min(256 / head.encoder.hidden, 1)  # Wide layers need smaller steps.
    recipe = replace(default_recipe(head), epochs=epochs, rate=rate)
    training.fit(head, frozen.of(x), check_labels(y, head.classes), recipe, variational_loss, seed)
    return Fusion(frozen, head).eval()
