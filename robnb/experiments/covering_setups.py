"""The experiments of chapters 5 and 6: make a small set, train on it, and attack the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from robnb import attacks, covering, data, figures, models, training
from robnb.core.devices import default_device
from robnb.core.errors import unknown
from robnb.core.seeds import seeded
from robnb.execution import cache
from robnb.execution.saving import Tensors
from robnb.experiments.pooling import fused
from robnb.experiments.setups import fit_copy, withstands
from robnb.experiments.timing import peak_gigabytes

DATASETS = {"digits": "digits", "mnist": "MNIST", "cifar10": "CIFAR-10"}
NETWORKS = {"mlp": "MLP", "convnet": "ConvNet"}
SETS = {  # The kinds of training set, and their colours.
    "All data": figures.BLACK,
    "Random": figures.GREY,
    "Covering": figures.SKY,
    "Weighted covering": figures.BLUE,
    "DM": figures.ORANGE,
    "GM": figures.PINK,
}
CONDENSERS: dict[str, Callable[..., data.Pair]] = {
    "DM": covering.distribution_matching,
    "GM": covering.gradient_matching,
}
# The published step sizes, of which chapter 5 tries several multiples.
RATES = {"DM": 1.0, "GM": 0.1}


@dataclass(frozen=True)
class Experiment:
    """A `name` such as "mnist-mlp", with the l2 budget `eps` and the sizes of the run.

    A ConvNet has `width` channels, and an MLP as many neurons in each hidden layer. `images`
    training images are used at most. The test split gives `tests` images that choose among
    settings, and as many others for the scores. Every network trains for about `updates` steps,
    against PGD with `steps` steps. `search` is the effort of the ensemble that scores it, or 0 for
    PGD, and `seconds` the time limit of the covering.
    """

    name: str
    eps: float
    width: int
    search: float
    images: int
    tests: int
    updates: int
    batch_size: int
    steps: int
    seconds: float

    def __post_init__(self) -> None:
        names = [f"{dataset}-{network}" for dataset in DATASETS for network in NETWORKS]
        if self.name not in names:
            raise unknown("experiment", self.name, names)

    @property
    def title(self) -> str:
        dataset, network = self.name.split("-")
        return f"{DATASETS[dataset]}, {NETWORKS[network]}"

    @property
    def train(self) -> data.Pair:
        return _load(self.name.split("-")[0], "train", self.images)

    def held_out(self, validation: bool) -> data.Pair:
        x, y = _load(self.name.split("-")[0], "test", 2 * self.tests)
        return (x[::2], y[::2]) if validation else (x[1::2], y[1::2])

    @cached_property
    def moments(self) -> tuple[list[float], list[float]]:
        deviation, mean = torch.std_mean(self.train[0], (0, 2, 3))
        return mean.tolist(), deviation.tolist()

    @property
    def network(self) -> Callable[[], nn.Sequential]:
        """What builds an untrained network for standardised inputs."""
        shape = tuple(self.train[0].shape[1:])
        if self.name.endswith("mlp"):
            return partial(models.mlp, shape, (self.width, self.width))
        return partial(models.pooled_convnet, shape, width=self.width)

    @property
    def fast_network(self) -> Callable[[], nn.Sequential]:
        """What builds the same networks in a faster form, which has no second derivative."""
        return self.network if self.name.endswith("mlp") else partial(_fused, self.network)

    def centres(self, k: int) -> Tensors:
        """Return the l2 covering with `k` centres a class."""
        return centres(*self.train, k, self.seconds)

    def real_set(self, kind: str, k: int, seed: int) -> Tensors:
        """Return one of `SETS` that is not condensed, as `x`, `y` and perhaps `weights`."""
        if kind in ("Covering", "Weighted covering"):
            wanted = ["x", "y", "weights"] if kind == "Weighted covering" else ["x", "y"]
            found = self.centres(k)
            return {name: found[name] for name in wanted}
        x, y = covering.random_subset(*self.train, k, seed) if kind == "Random" else self.train
        return {"x": x, "y": y}

    def condensed(
        self, kind: str, k: int, networks: int, multiple: float, real: int, seed: int
    ) -> Tensors:
        """Return the set that "DM" or "GM" makes with a `multiple` of its published step size.

        Each step sees `real` images of each class. GM trains on about as many images between its
        steps, whatever `k` is.
        """
        own: dict[str, Any] = {"network": self.fast_network}
        if kind == "GM":
            own = {"network": self.network, "epochs": math.ceil(100 / max(k, 10))}
        x, y = cache.stage(CONDENSERS[kind])(
            *self.train, k, networks=networks, rate=multiple * RATES[kind], batch_size=real,
            seed=seed, **own,
        )  # fmt: skip
        return {"x": x, "y": y}

    def trained(
        self, small: Tensors, radius: float | Tensor, seed: int, longer: int = 1
    ) -> tuple[nn.Module, list[float]]:
        """Train on `small` against attacks of `radius`, for `longer` times the usual steps.

        Return the network, and the mean loss of each epoch.
        """
        x, y, weights = small["x"], small["y"], small.get("weights")
        with seeded(seed, "weights", torch.device("cpu")):
            model = nn.Sequential(models.Normalise(*self.moments), self.fast_network())
        epochs = math.ceil(longer * self.updates / max(len(x) // self.batch_size, 1))
        recipe = training.Recipe(epochs, self.batch_size)
        loss = generalised_loss(y, radius, weights, self.steps)
        state, losses = fit_copy(model, x, torch.arange(len(y)), recipe, loss, seed)
        model.load_state_dict(state)
        return model.to(default_device()).eval(), losses

    def right(self, model: nn.Module, validation: bool = False) -> Tensor:
        """Say which clean images `model` gets right."""
        return attacks.margins(model, *self.held_out(validation)) <= 0

    def robust(self, model: nn.Module, validation: bool = False) -> Tensor:
        """Say which images withstand the attack that scores, or for `validation` a short PGD."""
        x, y = self.held_out(validation)
        if self.search and not validation:
            return withstands(model, x, y, self.eps, 2, self.search, 0)
        steps = 10 if validation else 20
        found = cache.stage(attacks.pgd)(model, x, y, self.eps, 2, steps=steps, stop_early=True)
        return attacks.margins(model, found, y) <= 0


_load = lru_cache(4)(data.load)


def _fused(build: Callable[[], nn.Sequential]) -> nn.Sequential:
    return fused(build())


@cache.stage
def centres(x: Tensor, y: Tensor, k: int, seconds: float) -> Tensors:
    """Return the l2 covering as `x`, `y`, `weights` and `radii`, and its widest class's `gap`."""
    c = covering.cover(x, k, labels=y, time_limit=seconds)
    gap = max(1 - low / high if high else 0 for low, high in c.ranges.values())
    more = {"weights": c.weights, "radii": c.radii, "gap": [gap]}
    chosen = {"x": x[c.indices], "y": y[c.indices]}
    return chosen | {name: torch.tensor(values) for name, values in more.items()}


def generalised_loss(
    y: Tensor, radius: float | Tensor, weights: Tensor | None, steps: int
) -> covering.GeneralisedLoss:
    """Return the l2 loss of `covering.fit`, for a training that is saved. It takes row numbers."""
    radii = torch.as_tensor(radius).float().expand(len(y))
    shares = torch.ones(len(y)) if weights is None else weights / weights.float().mean()
    y, radii, shares = (part.to(default_device()) for part in (y, radii, shares))
    return covering.GeneralisedLoss(y, radii, shares, 2, steps=steps if radii.any() else 0)


def experiments(p: SimpleNamespace) -> list[Experiment]:
    """Return the experiments that a chapter's parameters ask for."""
    sizes = p.images, p.tests, p.updates, p.batch_size, p.steps, p.seconds
    each = zip(p.names, p.eps, p.widths, p.search, strict=True)
    return [Experiment(*own, *sizes) for own in each]


def memory_of_cover(dataset: str, k: int, seconds: float) -> list[float]:
    """Cover a training set as one class. Return its size, the peak GB, the radius and the bound.

    The peak is that of the whole process, so call this in a fresh one.
    """
    x, _ = data.load(dataset)
    c = covering.cover(x, k, time_limit=seconds)
    return [len(x), peak_gigabytes(), c.radius, c.lower_bound]
