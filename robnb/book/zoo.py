"""The eight classifiers that the chapters on generative models compare."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robnb import data, training
from robnb.book.contents import unknown
from robnb.book.setups import Setup
from robnb.generative import PARENTS, DropoutClassifier, LatentClassifier
from robnb.generative.classifier import default_recipe, variational_loss

NAMES = [*PARENTS, "BNN"]
GENERATIVE = [name for name in NAMES if name.startswith("G")]
# A title, the training and test images, and the networks' sizes.
SIZES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "digits": ("digits, MLPs", 4000, 1000, {}),
    "mnist": (
        "MNIST, ConvNets",
        60_000,
        10_000,
        {"latent": 64, "hidden": 500, "channels": (64,) * 3},
    ),
}


def title(dataset: str) -> str:
    if dataset not in SIZES:
        raise unknown("dataset", dataset, SIZES)
    return SIZES[dataset][0]


def trained(dataset: str, name: str, effort: float, seed: int, variance: float = 0.5) -> nn.Module:
    """Return one of `NAMES`, trained on `dataset`. On MNIST it has the paper's networks."""
    label, (_, train, test, sizes) = title(dataset), SIZES[dataset]
    with torch.device("meta"):
        recipe = default_recipe(LatentClassifier("DFX" if name == "BNN" else name, **sizes))
    network: Callable[[], nn.Module] = partial(LatentClassifier, name, variance=variance, **sizes)
    if name == "BNN":
        network = partial(DropoutClassifier, channels=[2 * c for c in sizes.get("channels", ())])
    setup = Setup(label, dataset, (1, 28, 28), train, test, network, recipe, k=0).cut(effort)
    return setup.trained(training.cross_entropy if name == "BNN" else variational_loss, seed)


def steady(model: nn.Module) -> nn.Module:
    """Return the form of `model` to attack: without latent noise, which only hides gradients."""
    return model.using("mean") if isinstance(model, LatentClassifier) else model


def test_halves(dataset: str, count: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return two separate sets of up to `count` test inputs: one to test, one to calibrate."""
    x, y = data.load(dataset, "test", 2 * count)
    return (x[::2], y[::2]), (x[1::2], y[1::2])
