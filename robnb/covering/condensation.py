"""Small training sets that promise nothing: random subsets, and optimised synthetic inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from robnb import models, training
from robnb.core.arguments import (
    ANY_CLASSES,
    Array,
    as_tensor,
    check_finite,
    check_labels,
    whole_number,
)
from robnb.core.devices import usable
from robnb.core.kernels import tuned_kernels
from robnb.core.progress import progress
from robnb.core.seeds import seeded
from robnb.covering.coverings import class_rows

Network = Callable[[], nn.Sequential]
Range = tuple[float, float] | None
Device = torch.device | str | None


def random_subset(x: Array, y: Array, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return `k` different inputs of each class, or all of a smaller class, and their labels.

    Parameters
    ----------
    x, y
        Inputs (count, ...) and their classes (count,).

    Examples
    --------
    >>> from robnb import covering, data
    >>> x, y = data.load("digits", count=200)
    >>> covering.random_subset(x, y, k=2)[0].shape
    torch.Size([20, 1, 28, 28])
    """
    x, y, k = as_tensor(x), as_tensor(y), whole_number("k", k)
    classes = [torch.from_numpy(rows) for rows in class_rows(y, len(x), "y").values()]
    with seeded(seed, "subset", torch.device("cpu")):
        chosen = torch.cat([rows[torch.randperm(len(rows))[:k]] for rows in classes])
    return x[chosen], y[chosen]


def distribution_matching(
    x: Array,
    y: Array,
    k: int,
    network: Network | None = None,
    *,
    networks: int = 300,
    batch_size: int = 256,
    rate: float | None = None,
    augment: bool = False,
    bounds: Range = (0, 1),
    seed: int = 0,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return `k` synthetic inputs for each class, and their labels, after Zhao and Bilen.

    They start as real inputs. Each untrained network then moves them one step, so that each
    class's mean embedding, the input of the last layer, nears that of real inputs. The defaults
    suit the MLP. The published protocol, for the ConvNet, has 20,000 networks, rate 1, augmentation
    and `bounds=None`.

    Parameters
    ----------
    x, y
        Inputs (count, ...) and their classes (count,).
    network
        Builds a network that takes standardised inputs, by default an MLP.
    networks
        How many are built, which is the number of steps.
    batch_size
        Real inputs of each class in one step.
    rate
        The step size, by default 3 k and at most 10.
    augment
        Whether both sets of images are first shifted, scaled and turned alike.
    bounds
        The range within which the result stays, or `None`.

    Returns
    -------
    tuple of Tensor
        Inputs (classes * k, ...) and their labels, on the CPU.

    Examples
    --------
    >>> from robnb import covering, data
    >>> x, y = data.load("digits", count=200)
    >>> covering.distribution_matching(x, y, k=1, networks=3)[1]
    tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    """
    if rate is None:  # The k inputs of a class share its gradient, so fewer would overshoot.
        rate = min(3.0 * whole_number("k", k), 10.0)
    with _condensing(x, y, k, network, batch_size, rate, bounds, seed, device, False) as s:
        for _ in _counting(networks):
            embed = s.network()[:-1]
            real, synthetic = s.real(), s.synthetic
            if augment:
                real, synthetic = _warp_alike(real, synthetic)
            with torch.no_grad():
                wanted = _class_means(embed, real)
            s.descend((_class_means(embed, synthetic) - wanted).square().sum())
        return s.result()


def gradient_matching(
    x: Array,
    y: Array,
    k: int,
    network: Network | None = None,
    *,
    networks: int = 10,
    rounds: int = 10,
    epochs: int = 10,
    batch_size: int = 256,
    rate: float = 0.5,
    from_noise: bool = False,
    bounds: Range = (0, 1),
    seed: int = 0,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return `k` synthetic inputs for each class, and their labels, after Zhao, Mopuri and Bilen.

    A round moves the inputs so that each class's gradient in the weights points as that of real
    inputs does, and then trains the network on them. The published protocol for `k=10` has 1,000
    networks, 10 rounds, 50 epochs, rate 0.1, `from_noise` and `bounds=None`.

    Parameters
    ----------
    x, y, network, batch_size, rate, bounds
        As in `distribution_matching`.
    networks, rounds, epochs
        Fresh networks, rounds for each of them, and epochs of training in each round.
    from_noise
        Whether the inputs start as noise, and not as real ones.

    Returns
    -------
    tuple of Tensor
        Inputs (classes * k, ...) and their labels, on the CPU.

    Examples
    --------
    >>> from robnb import covering, data
    >>> x, y = data.load("digits", count=200)
    >>> covering.gradient_matching(x, y, k=1, networks=1, rounds=1)[0].shape
    torch.Size([10, 1, 28, 28])
    """
    rounds = whole_number("rounds", rounds)
    recipe = training.Recipe(
        epochs, 256, 0.01, optimiser="sgd", momentum=0.0, decay_every=epochs,
        mixed_precision=False, cuda_graph=epochs >= 30,
    )  # fmt: skip
    with _condensing(x, y, k, network, batch_size, rate, bounds, seed, device, from_noise) as s:
        for _ in _counting(networks):
            model = s.network()
            for turn in range(rounds):
                if turn:
                    shuffle = int(torch.randint(2**62, ()))
                    inputs = s.synthetic.flatten(0, 1)
                    training.fit(model, inputs, s.labels, recipe, seed=shuffle)
                wanted = _class_gradients(model, s.real(), s.classes)
                found = _class_gradients(model, s.synthetic, s.classes)
                s.descend(torch.stack(list(map(_misalignment, found, wanted))).sum())
        return s.result()


def _class_means(embed: nn.Module, x: Tensor) -> Tensor:
    with tuned_kernels(x):
        return embed(x.flatten(0, 1)).view(*x.shape[:2], -1).mean(1)


def _class_gradients(model: nn.Module, x: Tensor, classes: Tensor) -> list[Tensor]:
    """Return for each weight matrix the gradients of all classes' losses.

    `torch.vmap` would need grouped convolutions, which take five times as long on a CPU.
    """
    weights = model.named_parameters()  # A frozen one has a gradient to match too.
    matrices = {name: value.detach().requires_grad_() for name, value in weights if value.ndim > 1}

    def gradients(inputs: Tensor, label: Tensor) -> tuple[Tensor, ...]:
        logits = torch.func.functional_call(model, matrices, inputs)
        loss = functional.cross_entropy(logits, label.expand(len(inputs)))
        return torch.autograd.grad(
            loss, list(matrices.values()), create_graph=x.requires_grad, materialize_grads=True
        )

    return [torch.stack(each) for each in zip(*map(gradients, x, classes), strict=True)]


def _misalignment(first: Tensor, second: Tensor) -> Tensor:
    """Sum one minus the cosine, over classes and over a layer's output units."""
    first, second = first.flatten(2), second.flatten(2)
    return (1 - (first * second).sum(2) / (first.norm(dim=2) * second.norm(dim=2) + 1e-6)).sum()


def _warp_alike(*batches: Tensor) -> list[Tensor]:
    """Give all images of a class, in every batch, the same random shift, scale and turn."""
    if batches[0].ndim != 5:
        raise ValueError("augment needs x to be images (batch, channels, height, width)")
    classes, _, *shape = batches[0].shape
    turn, zoom, right, down = 2 * torch.rand(4, classes, device=batches[0].device) - 1
    cos, sin = 1.2**zoom * (0.26 * turn).cos(), 1.2**zoom * (0.26 * turn).sin()
    maps = torch.stack([cos, -sin, right / 4, sin, cos, down / 4], 1).view(-1, 2, 3)
    grid = functional.affine_grid(maps, [classes, *shape], align_corners=False)
    warp = partial(functional.grid_sample, grid=grid, padding_mode="border", align_corners=False)
    return [warp(batch.flatten(1, 2)).view(batch.shape) for batch in batches]


def _counting(networks: int) -> Iterator[None]:
    networks = whole_number("networks", networks)
    with progress(networks, "Condensing", "network") as bar:
        for _ in range(networks):
            yield
            bar.update()


class _Synthesis:
    """What both methods share. Inputs are standardised, and have the axes (class, input, ...)."""

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        k: int,
        build: Network | None,
        batch_size: int,
        rate: float,
        bounds: Range,
        from_noise: bool,
    ) -> None:
        rows = class_rows(check_labels(y, ANY_CLASSES), len(x), "y")
        if x.ndim < 2:
            raise ValueError(f"x must be a batch of inputs, and has the shape {tuple(x.shape)}")
        check_finite("x", x)
        if bounds and not bounds[0] <= x.min() <= x.max() <= bounds[1]:
            raise ValueError("x is outside bounds: pass the range of your inputs, or bounds=None")
        if not 0 < rate < torch.inf:
            raise ValueError(f"rate must be positive and finite, not {rate}")
        axes = (0, 2, 3) if x.ndim == 4 else None
        self.deviation, self.mean = torch.std_mean(x, axes, correction=0, keepdim=True)
        self.deviation = self.deviation.where(self.deviation > 0, 1)
        self.x, self.bounds = x, bounds
        self.rows = [torch.from_numpy(part).to(x.device) for part in rows.values()]
        self.classes = torch.tensor(list(rows), device=x.device)
        self.labels = self.classes.repeat_interleave(whole_number("k", k))
        self.batch_size = whole_number("batch_size", batch_size)
        self.build = build or partial(models.mlp, x.shape[1:], (128, 128), max(rows) + 1)
        start = self.real(int(k))
        self.synthetic = (torch.randn_like(start) if from_noise else start).requires_grad_()
        self.optimiser = torch.optim.SGD([self.synthetic], rate, momentum=0.5)

    def network(self) -> nn.Sequential:
        with self.x.device:
            return self.build().eval()

    def real(self, count: int | None = None) -> Tensor:
        """Draw a batch from each class, with repeats only if the class is too small."""
        places = torch.arange(count or self.batch_size, device=self.x.device)
        shuffled = [rows[torch.randperm(len(rows), device=rows.device)] for rows in self.rows]
        chosen = torch.cat([rows[places % len(rows)] for rows in shuffled])
        batch = self.x.index_select(0, chosen).sub_(self.mean).div_(self.deviation)
        return batch.unflatten(0, (len(self.rows), -1))

    def descend(self, loss: Tensor) -> None:
        (self.synthetic.grad,) = torch.autograd.grad(loss, self.synthetic)
        self.optimiser.step()
        if self.bounds:
            low, high = ((end - self.mean) / self.deviation for end in self.bounds)
            self.synthetic.detach().clamp_(low, high)

    def result(self) -> tuple[Tensor, Tensor]:
        x = (self.synthetic.detach().flatten(0, 1) * self.deviation + self.mean).cpu()
        if not x.isfinite().all():
            raise FloatingPointError("the synthetic inputs are no longer finite: lower the rate")
        return x.clamp(*self.bounds) if self.bounds else x, self.labels.cpu()


@contextmanager
def _condensing(
    x: Array,
    y: Array,
    k: int,
    network: Network | None,
    batch_size: int,
    rate: float,
    bounds: Range,
    seed: int,
    device: Device,
    from_noise: bool,
) -> Iterator[_Synthesis]:
    place = usable(device)
    with torch.inference_mode(False), seeded(seed, "condensation", place), torch.enable_grad():
        x, y = as_tensor(x).to(place, torch.float32), as_tensor(y)
        yield _Synthesis(x, y, k, network, batch_size, rate, bounds, from_noise)
