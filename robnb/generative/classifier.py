"""Seven latent-variable classifiers, which are one class over a table of parents."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robnb import training
from robnb.core.arguments import Array, as_tensor, check_labels, whole_number
from robnb.core.kernels import Linear
from robnb.generative.networks import Doubling, Factor, convolutional_head, convolutional_trunk

# The parents of each variable. A root z is standard normal, and a root y is uniform. DFX and DBX
# condition on x, and have no density for it.
PARENTS = {
    "GFZ": {"z": "", "y": "z", "x": "zy"},
    "GFY": {"y": "", "z": "y", "x": "zy"},
    "GBZ": {"z": "", "y": "z", "x": "z"},
    "GBY": {"y": "", "z": "y", "x": "z"},
    "DFZ": {"z": "", "x": "z", "y": "zx"},
    "DFX": {"z": "x", "y": "zx"},
    "DBX": {"z": "x", "y": "z"},
}
ESTIMATORS = "shared", "independent", "mean"
Values = dict[str, Tensor]


def divergence(mean: Tensor, log_scale: Tensor) -> Tensor:
    """Return the KL divergence of a normal law with independent entries from the standard one."""
    return ((mean.square() + (2 * log_scale).expm1()) / 2 - log_scale).sum(-1)


class LatentClassifier(nn.Module):
    """A model of an input x, its class y and a latent z, which classifies by Bayes' rule.

    Parameters
    ----------
    name
        A key of `PARENTS`.
    input_shape
        The shape of one input.
    samples
        Draws of z for each class, in a prediction.
    estimator
        "shared" gives the classes the same noise, "independent" is the paper's, and "mean" uses the
        encoder's mean, which is deterministic and fast but no longer estimates p(x, y).
    variance, bounded
        x is Gaussian with this variance, around a mean in [0, 1] unless `bounded` is false.
    latent
        The dimension of z.
    hidden, depth
        The width and number of each network's dense hidden layers.
    channels
        With these, the networks that read and draw images are convolutional.
    bfloat16
        Run the convolutions in that type on a processor that has it, which is faster.

    Examples
    --------
    >>> from robnb import data, generative
    >>> x, y = data.load("digits", count=200)
    >>> model = generative.LatentClassifier("GBZ")
    >>> model(x[:2]).shape, model.log_joint(x[:2]).shape
    (torch.Size([2, 10]), torch.Size([2, 10]))
    """

    def __init__(
        self,
        name: str,
        input_shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        samples: int = 10,
        *,
        estimator: str = "shared",
        variance: float = 0.5,
        latent: int = 32,
        hidden: int = 256,
        channels: Sequence[int] = (),
        bounded: bool = True,
        depth: int = 1,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        if name not in PARENTS:
            raise ValueError(f"name must be one of {', '.join(PARENTS)}, not {name!r}")
        if not 0 < variance < math.inf:
            raise ValueError(f"variance must be positive and finite, not {variance}")
        if channels and len(input_shape) != 3:
            raise ValueError("channels needs an input_shape of (channels, height, width)")
        self.name, self.input_shape, self.variance = name, tuple(input_shape), variance
        self.classes, self.bounded = whole_number("classes", classes, 2), bounded
        self._set_estimator(estimator, samples)
        self.latent, d = whole_number("latent", latent), math.prod(input_shape)
        sizes = {"x": hidden if channels else d, "y": self.classes, "z": latent}

        def factor(child: str, parents: str) -> Factor:
            outputs = {"x": d, "y": self.classes, "z": 2 * latent}[child]
            draws, reads = bool(channels) and child == "x", bool(channels) and "x" in parents
            return Factor(
                {parent: sizes[parent] for parent in parents},
                hidden,
                convolutional_head(input_shape, channels, hidden, bfloat16)
                if draws
                else Linear(hidden, outputs),
                whole_number("depth", depth) + bool(channels and (name, child) == ("GBZ", "y")),
                convolutional_trunk(input_shape, channels, hidden, bfloat16) if reads else None,
            )

        self.encoder = factor("z", "xy")
        self.factors = nn.ModuleDict({v: factor(v, of) for v, of in PARENTS[name].items() if of})

    def _set_estimator(self, estimator: str, samples: int) -> None:
        if estimator not in ESTIMATORS:
            raise ValueError(f"estimator must be one of {', '.join(ESTIMATORS)}, not {estimator!r}")
        self.estimator, self.samples = estimator, whole_number("samples", samples)

    def using(self, estimator: str = "shared", samples: int = 10) -> "LatentClassifier":
        """Return a view of this model, with the same weights, that predicts in another way."""
        view = copy.copy(self)
        view._set_estimator(estimator, samples)
        return view

    @property
    def has_density(self) -> bool:
        """Whether the model has a density for x, and does not only condition on it."""
        return "x" in self.factors

    def forward(self, x: Array) -> Tensor:
        """Return log p(y | x), of shape (batch, classes)."""
        return self.log_joint(x).log_softmax(1)

    def log_joint(self, x: Array, among: Tensor | None = None) -> Tensor:
        """Estimate log p(x, y) for each class, without log p(x) if the model has no density.

        `among`, of shape (batch, count), names the only classes that are wanted for each input.
        The time is about proportional to their count.
        """
        flat = self.flatten(x)
        draws = 1 if self.estimator == "mean" else self.samples
        one_hot = torch.eye(self.classes, device=flat.device, dtype=flat.dtype)
        if among is not None and (among.ndim != 2 or len(among) != len(flat) or not among.shape[1]):
            raise ValueError(f"among must have a row of classes for each input, not {among.shape}")
        y = one_hot[None] if among is None else one_hot[among]
        width = flat.shape[1] if self.has_density else 256
        rows = max(2 ** (20 if flat.is_cpu else 25) // (draws * y.shape[1] * width), 1)
        parts = zip(flat.split(rows), itertools.cycle(y.split(rows)))
        return torch.cat([self.importance_sample(*part, draws) for part in parts])

    def importance_sample(self, flat: Tensor, y: Tensor, draws: int, **given: Tensor) -> Tensor:
        """Average p(x, y, z) / q(z | x, y) over draws of z. The axes are (draw, input, class)."""
        values = given | {"x": flat[None, :, None], "y": y[None]}
        mean, log_scale = self.encode(values)
        own = y.shape[1] if self.estimator == "independent" else 1
        noise = mean.new_zeros(draws, len(flat), own, mean.shape[-1])
        if self.estimator != "mean":
            noise.normal_()
        values["z"] = mean + log_scale.exp() * noise
        prior_mean, prior_log_scale = self.prior(values)
        standard = (values["z"] - prior_mean) / prior_log_scale.exp()
        log_ratio = (log_scale - prior_log_scale + (noise.square() - standard.square()) / 2).sum(-1)
        return (self.log_observed(values) + log_ratio).logsumexp(0) - math.log(draws)

    def elbo(self, values: Values) -> Tensor:
        """Return a one-draw lower bound on log p(x, y), with the KL term in closed form."""
        mean, log_scale = self.encode(values)
        values = values | {"z": mean + log_scale.exp() * torch.randn_like(mean)}
        prior_mean, prior_log_scale = self.prior(values)
        gap, ratio = (mean - prior_mean) / prior_log_scale.exp(), log_scale - prior_log_scale
        return self.log_observed(values) - divergence(gap, ratio)

    def encode(self, values: Values) -> tuple[Tensor, ...]:
        """Return the mean and log-deviation of q(z | x, y)."""
        return self.encoder(values).chunk(2, -1)

    def prior(self, values: Values) -> tuple[Tensor, ...]:
        """Return the mean and log-deviation of z given its parents."""
        if "z" in self.factors:
            return self.factors["z"](values).chunk(2, -1)
        return (values["z"].new_zeros(()),) * 2

    def decode(self, values: Values) -> Tensor:
        """Return the mean of x given its parents."""
        mean = self._decoder_output(values)
        return mean.sigmoid() if self.bounded else mean

    def _decoder_output(self, values: Values) -> Tensor:
        return self.factors["x"](values)

    def log_observed(self, values: Values) -> Tensor:
        """Return the log-probability of y and of x, each given its parents."""
        total = values["z"].new_full((), -math.log(self.classes))
        if "y" in self.factors:
            total = (self.factors["y"](values).log_softmax(-1) * values["y"]).sum(-1)
        if self.has_density:
            mean, x = torch.broadcast_tensors(self.decode(values), values["x"])
            error = functional.mse_loss(mean, x, reduction="none").sum(-1)
            constant = x.shape[-1] * math.log(2 * math.pi * self.variance)
            total = total - (error / self.variance + constant) / 2
        return total

    def flatten(self, x: Array) -> Tensor:
        """Return a batch of inputs as flat vectors on this model's device."""
        x = x if isinstance(x, Tensor) else as_tensor(x)
        if x.shape[1:] != self.input_shape:
            raise ValueError(f"x must be a batch of shape {self.input_shape}, not {tuple(x.shape)}")
        return x.flatten(1).to(next(self.parameters()))


def variational_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Minus the evidence lower bound at the true label. There is no other loss for classifying."""
    assert isinstance(model, LatentClassifier)
    flat = model.flatten(x)
    return -model.elbo({"x": flat, "y": functional.one_hot(y, model.classes).to(flat)}).mean()


def default_recipe(model: LatentClassifier) -> training.Recipe:
    """Return how to train `model`. The sums over pixels need float32."""
    recipe = training.Recipe(mixed_precision=False, cuda_graph=True)
    if not isinstance(model.encoder.trunk, nn.Identity):
        return replace(recipe, epochs=20, batch_size=250, rate=1e-3)
    return (
        replace(recipe, epochs=35, rate=1e-2) if model.has_density else replace(recipe, epochs=25)
    )


def start_at(model: LatentClassifier, brightness: float) -> LatentClassifier:
    """Let an untrained convolutional decoder draw images of that mean, and return `model`.

    From grey, the first steps towards dark images overshoot to black, where the sigmoid is flat.
    """
    biases = [m.get_parameter("bias") for m in model.modules() if isinstance(m, Doubling)]
    if model.bounded and biases and not biases[-1].any():
        nn.init.constant_(biases[-1], torch.tensor(brightness).logit(0.01).item())
    return model


def fit(
    model: LatentClassifier, x: Array, y: Array, epochs: int | None = None, seed: int = 0
) -> list[float]:
    """Train `model` in place by variational inference, and return the loss of each epoch.

    Parameters
    ----------
    x, y
        Inputs (count, *model.input_shape) and their classes (count,).
    epochs
        By default 20 to 35, to suit the model.

    Examples
    --------
    >>> from robnb import data, generative
    >>> x, y = data.load("digits", count=200)
    >>> model = generative.LatentClassifier("GBZ")
    >>> len(generative.fit(model, x, y, epochs=2))
    2
    """
    if not isinstance(model, LatentClassifier):
        raise ValueError(f"model must be a LatentClassifier, not {type(model).__name__}")
    x, y = as_tensor(x), check_labels(as_tensor(y), model.classes)
    if model.has_density and model.bounded and len(x) and (x.min() < -0.5 or x.max() > 1.5):
        raise ValueError(
            "x is far outside [0, 1]: rescale it, or build the model with bounded=False"
        )
    recipe = default_recipe(model)
    recipe = recipe if epochs is None else replace(recipe, epochs=epochs)
    start_at(model, x.float().mean().nan_to_num(0.5).item())
    return training.fit(model, x, y, recipe, variational_loss, seed)
