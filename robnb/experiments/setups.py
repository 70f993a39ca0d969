"""The pairs of data set and network that chapters experiment on, and how each is trained."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robnb import attacks, data, models, smoothing, training
from robnb.core.arguments import whole_number
from robnb.core.devices import default_device
from robnb.core.errors import unknown
from robnb.core.precision import cpu_bfloat16
from robnb.core.seeds import seeded
from robnb.execution import cache
from robnb.smoothing import Gaussian, Noise, NoisyLoss, raising_k
from robnb.training import Loss, Recipe

LONG_EPOCH = 5000  # Inputs. A shorter epoch is not worth saving, and its training ends soon.


@dataclass(frozen=True)
class Setup:
    """A data set, a network and a recipe.

    `k` is the EGG parameter that Li et al. (2022) use for this data. Their networks meet it
    gradually, over the share `k_warm_up` of training, and for ImageNet by `fine_tuning` a network
    that was trained under Gaussian noise.
    """

    title: str
    dataset: str
    shape: tuple[int, ...]
    train_images: int
    test_images: int
    network: Callable[[], nn.Module]
    recipe: Recipe
    k: int = 0
    k_warm_up: float = 0.0
    fine_tuning: Recipe | None = None

    @property
    def d(self) -> int:
        return math.prod(self.shape)

    def cut(self, effort: float) -> "Setup":
        """Return this setup with its epochs and its training images both cut to `effort`."""
        if not 0 < effort <= 1:
            raise ValueError(f"effort must be above 0 and at most 1, not {effort}")

        def shorter(recipe: Recipe) -> Recipe:
            return replace(recipe, epochs=math.ceil(recipe.epochs * effort))

        return replace(
            self,
            train_images=math.ceil(self.train_images * effort),
            recipe=shorter(self.recipe),
            fine_tuning=self.fine_tuning and shorter(self.fine_tuning),
        )

    def test_set(self, count: int) -> tuple[Tensor, Tensor]:
        """Return `count` evenly spaced test inputs and their labels."""
        if whole_number("images", count) > self.test_images:
            raise ValueError(f"images must be {self.test_images} at most for {self.dataset}")
        return data.load(self.dataset, "test", count, self.test_images // count)

    def trained(
        self, loss: Loss | Sequence[Loss], seed: int, start: nn.Module | None = None
    ) -> nn.Module:
        """Return the network trained with `loss`, from `start`'s weights or from random ones."""
        return self.fitted(loss, seed, start)[0]

    def fitted(
        self, loss: Loss | Sequence[Loss], seed: int, start: nn.Module | None = None
    ) -> tuple[nn.Module, list[float]]:
        """Return the network of `trained`, and the mean loss of each epoch."""
        with seeded(seed, "weights", torch.device("cpu")):
            model = self.network()
        if start is not None:
            model.load_state_dict(start.state_dict())
        x: Tensor | data.Photographs
        if self.dataset == "imagenet":
            x, y = data.imagenet_training_set()
        else:
            x, y = data.load(self.dataset, "train", self.train_images)
        weights, losses = fit_copy(model, x, y, self.recipe, loss, seed, self.network)
        model.load_state_dict(weights)
        return model.to(default_device()).eval(), losses

    def trained_under(self, noise: Noise, seed: int) -> nn.Module:
        """Return the network trained on inputs with `noise` added."""
        if not (noise.k and self.k_warm_up):
            return self.trained(NoisyLoss(noise), seed)
        losses = raising_k(noise, self.k_warm_up)
        if self.fine_tuning is None:
            return self.trained(losses, seed)
        start = self.trained_under(Gaussian(noise.d, noise.sigma), seed)
        return replace(self, recipe=self.fine_tuning).trained(losses, seed, start)


def fast_cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The loss of standard training, in bfloat16 on a processor that has it."""
    with cpu_bfloat16():
        return training.cross_entropy(model, x, y)


@cache.stage
def fit_copy(
    model: nn.Module,
    x: Tensor | data.Photographs,
    y: Tensor,
    recipe: Recipe,
    loss: Loss | Sequence[Loss],
    seed: int,
    builder: Callable[[], nn.Module] | None = None,
) -> tuple[dict[str, Tensor], list[float]]:
    """Train a copy of `model`, and return its weights and each epoch's loss.

    The `builder` of the model only enters the key under which they are saved.
    """
    model = copy.deepcopy(model).to(default_device()).to(memory_format=torch.channels_last)
    folder = cache.scratch() if len(y) >= LONG_EPOCH else None
    losses = training.fit(model, x, y, recipe, loss, seed, resume=folder)
    return model.to(memory_format=torch.contiguous_format).state_dict(), losses


_SGD = Recipe(1, 256, 0.1, 1e-4, "sgd", flip=True, mixed_precision=False, cuda_graph=True)
SETUPS = {
    "digits-mlp": Setup(
        "digits, MLP", "digits", (1, 28, 28), 4000, 1000, models.mlp,
        Recipe(40, 200, 1e-2, 0.05, cuda_graph=True), k=386,
    ),
    "digits-convnet": Setup(
        "digits, ConvNet", "digits", (1, 28, 28), 4000, 1000, models.convnet,
        Recipe(10, 100, 5e-3, 0.05, cuda_graph=True), k=386,
    ),
    "mnist-convnet": Setup(
        "MNIST, ConvNet", "mnist", (1, 28, 28), 60_000, 10_000, models.convnet,
        Recipe(8, 500, 5e-3, 0.05, cuda_graph=True), k=380,
    ),
    "cifar10-resnet10": Setup(
        "CIFAR-10, ResNet-10", "cifar10", (3, 32, 32), 30_000, 10_000, models.resnet10,
        Recipe(80, 500, 6e-3, 0.1, shift=3, flip=True, cuda_graph=True), k=1530,
    ),
    "cifar10-resnet10-narrow": Setup(
        "CIFAR-10, narrow ResNet-10", "cifar10", (3, 32, 32), 50_000, 10_000,
        partial(models.resnet10, width=32),
        Recipe(12, 125, 6e-3, 0.1, shift=2, flip=True, cuda_graph=True),
    ),
    "cifar10-resnet110": Setup(
        "CIFAR-10, ResNet-110", "cifar10", (3, 32, 32), 50_000, 10_000, models.resnet110,
        replace(_SGD, epochs=150, rate=0.01, decay_every=50, shift=4), k=1530, k_warm_up=2 / 3,
    ),
    "cifar10-vgg16": Setup(
        "CIFAR-10, VGG-16", "cifar10", (3, 32, 32), 50_000, 10_000, models.vgg16,
        replace(_SGD, epochs=150, rate=0.05, weight_decay=5e-4, decay_every=60, shift=4), k=1530,
    ),
    "imagenet-resnet50": Setup(
        "ImageNet, ResNet-50", "imagenet", (3, 224, 224), 1_281_167, 50_000, models.resnet50,
        replace(_SGD, epochs=90, batch_size=400, rate=0.1, decay_every=30), k=75_260,
        k_warm_up=0.75,
        fine_tuning=replace(_SGD, epochs=6, batch_size=96, rate=1e-3, decay_every=1),
    ),
}  # fmt: skip


def setup(name: str, effort: float = 1.0) -> Setup:
    """Return the setup `name`, cut to `effort`."""
    if name not in SETUPS:
        raise unknown("setup", name, SETUPS)
    return SETUPS[name].cut(effort)


@cache.stage
def _log(
    model: nn.Module, x: Tensor, y: Tensor, noise: Noise, resume: bool, options: dict[str, Any]
) -> dict[str, np.ndarray]:
    certify = cache.resumable(smoothing.certify) if resume else smoothing.certify
    log = smoothing.make_log(certify(model, x, noise, **options), y)
    return {name: log[name].to_numpy() for name in ("idx", "predict", "radius", "correct")}


def certified(
    model: nn.Module, x: Tensor, y: Tensor, noise: Noise, resume: bool = False, **options: Any
) -> pd.DataFrame:
    """Return the log of `smoothing.certify`, saved at its end, and with `resume` as it goes."""
    return pd.DataFrame(_log(model, x, y, noise, resume, options))


def best_over_sigma(logs: Sequence[pd.DataFrame], radii: np.ndarray) -> np.ndarray:
    """Say which inputs are certified at each radius, by whichever log certifies most there.

    The result has the shape (inputs, radii), and its mean is the curve of `smoothing.best_of`.
    """
    hits = np.array([log.radius.where(log.correct == 1).to_numpy() for log in logs])
    hits = hits[:, :, None] >= radii
    return np.take_along_axis(hits, hits.mean(1, keepdims=True).argmax(0, keepdims=True), 0)[0]


@cache.stage
def withstands(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: float, effort: float, seed: int
) -> Tensor:
    """Say which inputs `attacks.ensemble` cannot break, with a share `effort` of its usual work."""
    return ~attacks.evaluate(model, x, y, eps, norm, seed=seed, effort=effort).broken
