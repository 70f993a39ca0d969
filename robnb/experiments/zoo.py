"""The classifiers that the chapters on generative models compare, and the attacks on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robnb import attacks, data, generative, training
from robnb.attacks.objectives import class_margin, likely_rivals
from robnb.core.arguments import check_finite
from robnb.core.contract import evaluating
from robnb.core.devices import default_device
from robnb.core.errors import unknown
from robnb.core.kernels import tuned_kernels
from robnb.core.seeds import seeded
from robnb.execution import cache
from robnb.experiments.setups import Setup, withstands
from robnb.generative import PARENTS, DropoutClassifier, Fusion, LatentClassifier
from robnb.generative.classifier import default_recipe, start_at, variational_loss
from robnb.generative.fusion import Features

NAMES = [*PARENTS, "BNN"]
GENERATIVE = [name for name in NAMES if name.startswith("G")]


@dataclass(frozen=True)
class Task:
    """A data set, the networks' `sizes`, and the `changes` to each model's default recipe.

    A model without a density for x has far less to learn, and gets the share `brief` of the epochs.
    `brightness` is the mean of the pixels.
    """

    title: str
    dataset: str
    train_images: int
    sizes: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = (1, 28, 28)
    classes: int = 10
    brief: float = 1.0
    brightness: float = 0.13


_MNIST_SIZES = {"latent": 64, "hidden": 500, "channels": (64, 64, 64)}
_MNIST = Task(
    "MNIST, ConvNets", "mnist", 60_000, _MNIST_SIZES | {"bfloat16": True},
    {"epochs": 8, "batch_size": 100, "rate": 2e-3}, brief=0.5,
)  # fmt: skip
_PLANE_OR_FROG = Task(
    "plane or frog, ConvNets", "plane-or-frog", 10_000,
    {"latent": 128, "hidden": 500, "channels": (32, 32, 64), "bfloat16": True},
    {"epochs": 20, "batch_size": 100, "rate": 1e-3}, (3, 32, 32), 2, 0.5, 0.47,
)  # fmt: skip
_PUBLISHED = {"batch_size": 50, "decay_every": 1000}  # That is, a constant rate.
TASKS = {
    "digits": Task("digits, MLPs", "digits", 4000),
    "cluttered-digits": Task("digits on photographs, MLPs", "cluttered-digits", 4000),
    "mnist": _MNIST,
    "mnist-paper": replace(
        _MNIST, sizes=_MNIST_SIZES, changes=_PUBLISHED | {"epochs": 100, "rate": 1e-4}, brief=1
    ),
    "plane-or-frog": _PLANE_OR_FROG,
    "plane-or-frog-paper": replace(
        _PLANE_OR_FROG, sizes={"latent": 128, "hidden": 1000, "channels": (64, 128, 256)},
        changes=_PUBLISHED | {"epochs": 200, "rate": 5e-5}, brief=1,
    ),
    "cifar10": replace(
        _PLANE_OR_FROG, title="CIFAR-10, ConvNets", dataset="cifar10", train_images=50_000,
        changes=_PLANE_OR_FROG.changes | {"epochs": 8}, classes=10,
    ),
}  # fmt: skip


def _task(name: str) -> Task:
    if name not in TASKS:
        raise unknown("dataset", name, TASKS)
    return TASKS[name]


def title(dataset: str) -> str:
    """Return the caption of one of `TASKS`."""
    return _task(dataset).title


def trained(dataset: str, name: str, effort: float, seed: int, variance: float = 0.5) -> nn.Module:
    """Return one of `NAMES`, trained on one of `TASKS`."""
    return fitted(dataset, name, effort, seed, variance)[0]


def fitted(
    dataset: str, name: str, effort: float, seed: int, variance: float = 0.5
) -> tuple[nn.Module, list[float]]:
    """Return the model of `trained`, and the mean loss of each epoch."""
    task = _task(dataset)
    form: dict[str, Any] = {"input_shape": task.shape, "classes": task.classes}
    sizes: dict[str, Any] = form | task.sizes | {"variance": variance}
    with torch.device("meta"):
        like = LatentClassifier("DFX" if name == "BNN" else name, **sizes)
    recipe = replace(default_recipe(like), **task.changes)
    if not like.has_density:
        recipe = replace(recipe, epochs=math.ceil(task.brief * recipe.epochs))
    network: Callable[[], nn.Module] = partial(_latent, name, task.brightness, sizes)
    if name == "BNN":
        doubled = [2 * count for count in task.sizes.get("channels", ())]
        fast = task.sizes.get("bfloat16", False)
        network = partial(DropoutClassifier, channels=doubled, bfloat16=fast, **form)
    setup = Setup(task.title, task.dataset, task.shape, task.train_images, 0, network, recipe)
    loss = training.cross_entropy if name == "BNN" else variational_loss
    return setup.cut(effort).fitted(loss, seed)


def _latent(name: str, brightness: float, sizes: dict[str, Any]) -> LatentClassifier:
    return start_at(LatentClassifier(name, **sizes), brightness)


@cache.stage
def _weights(make: Callable[..., nn.Module], *arguments: Any, **options: Any) -> dict[str, Tensor]:
    return make(*arguments, **options).state_dict()


def fused(
    body: nn.Module, x: Tensor, y: Tensor, name: str, epochs: int, seed: int, **sizes: Any
) -> Fusion:
    """Return `generative.fuse` of the same arguments, which is saved."""
    features = Features(body, x[:100])  # Only for its shape: the saved weights replace its moments.
    head = LatentClassifier(name, features.mean.shape, bounded=False, **sizes).to(features.scale)
    model = Fusion(features, head)
    model.load_state_dict(_weights(generative.fuse, body, x, y, name, epochs, seed, **sizes))
    return model.eval()


def tuned(base: LatentClassifier, x: Tensor, y: Tensor, unlabelled: Tensor, seed: int) -> nn.Module:
    """Return `generative.tune` of the same arguments, which is saved."""
    model = generative.Manipulable(base)
    model.load_state_dict(_weights(generative.tune, base, x, y, unlabelled, seed=seed))
    return model.eval()


def steady(model: nn.Module) -> nn.Module:
    """Return the form of `model` to attack: without latent noise, which only hides gradients."""
    return model.using("mean") if isinstance(model, LatentClassifier | Fusion) else model


def pair_margin(model: nn.Module, x: Tensor, pairs: Tensor) -> Tensor:
    """Return `class_margin`, without decoding the classes that it does not compare."""
    if not isinstance(model, LatentClassifier | Fusion):
        return class_margin(model, x, pairs)
    with tuned_kernels(x):
        return model.log_joint(x, pairs).diff()[:, 0]


def _pairs(model: nn.Module, x: Tensor, y: Tensor, count: int, seed: int) -> list[Tensor]:
    """Pair each label with the likeliest wrong class, then with the next, `count` times."""
    rivals = likely_rivals(scores(steady(model), x, seed), y, count)
    return [torch.stack([y, rival], 1) for rival in rivals]


@cache.stage
def attacked(
    model: nn.Module,
    attack: str,
    x: Tensor,
    y: Tensor,
    eps: float,
    steps: int,
    seed: int,
    pairs: int | None = None,
) -> Tensor:
    """Run one of Li et al.'s five attacks on the steady form of `model`.

    CW ignores `eps`, and SPSA aims at the likeliest wrong class.
    """
    calls: dict[str, Callable[..., Tensor]] = {
        "FGSM": partial(attacks.fgsm, eps=eps),
        "PGD": partial(attacks.pgd, eps=eps, steps=steps),
        "MIM": partial(attacks.mim, eps=eps, steps=steps),
        "SPSA": partial(
            attacks.spsa, eps=eps, steps=steps // 2 + 1, pairs=pairs, objective=pair_margin
        ),
        "CW": partial(attacks.cw, steps=steps),
    }
    aims = _pairs(model, x, y, 1, seed)[0] if attack == "SPSA" else y
    return calls[attack](steady(model), x, aims, seed=seed)


@cache.stage
def scores(model: nn.Module, x: Tensor, seed: int) -> Tensor:
    """Return log p(x, y) for each class, or else the logits, from draws that no attack has seen."""
    score, device = getattr(model, "log_joint", model), default_device()
    with evaluating(model), seeded(seed, "scoring", device), torch.no_grad():
        found = torch.cat([score(part.to(device)) for part in x.split(500)]).double()
    check_finite("the model's output", found)
    return found


def right(model: nn.Module, x: Tensor, y: Tensor, seed: int) -> Tensor:
    """Say which of `x` get their label from `model`. `y` may be the longer."""
    return scores(model, x, seed).argmax(1) == y[: len(x)]


@cache.stage
def robust(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    found: list[Tensor],
    eps: float,
    steps: int,
    effort: float,
    seed: int,
) -> Tensor:
    """Say which of `x` survive the attacks `found`, and then stronger ones on the random `model`.

    These are MIM through two draws towards each of three likely classes, and `attacks.ensemble`
    unless `effort` is 0. Each input is scored once, at the attack that is worst on other draws.
    Scoring it at all of them would count the model's bad luck as many times.
    """
    target = model.using(model.estimator, 2) if isinstance(model, LatentClassifier) else model
    worst = attacks.worst_case(target, [x, *found], y, seed + 1)
    rows = attacks.margins(model, worst, y, seed + 2) <= 0
    if rows.any():
        aim = partial(attacks.mim, target, x[rows], eps=eps, steps=steps, objective=pair_margin)
        aimed = [aim(y=pair, seed=seed) for pair in _pairs(model, x[rows], y[rows], 3, seed)]
        worst[rows] = attacks.worst_case(model, [worst[rows], *aimed], y[rows], seed + 3)
    standing = attacks.margins(model, worst, y, seed) <= 0
    if effort:
        rest = withstands(model, x[standing], y[standing], eps, math.inf, effort, seed)
        return standing.masked_scatter(standing, rest)
    return standing


def test_halves(dataset: str, count: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return two separate sets of up to `count` test inputs: one to test, one to calibrate."""
    x, y = data.load(TASKS[dataset].dataset if dataset in TASKS else dataset, "test", 2 * count)
    return (x[::2], y[::2]), (x[1::2], y[1::2])
