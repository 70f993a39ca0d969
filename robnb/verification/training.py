"""Certified training: a loss on interval bounds, mixed with the loss that an attack reaches."""

import copy
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robnb import propagation
from robnb.attacks.training import hardest
from robnb.core.arguments import as_tensor, check_labels, whole_number
from robnb.core.precision import half_type
from robnb.core.threat import Ball, Bounds, check_threat


@dataclass(frozen=True)
class CertifiedLoss:
    """A mix of the cross-entropies under attack and at IBP's bounds: MTL-IBP (De Palma et al.).

    An attack's loss is too low and IBP's too high, so the true worst loss lies between them.
    The intervals of an untrained network are so wide that a constant would be the best classifier.
    So within `training.fit` the budget grows from 0, and IBP's weight is held back while the
    network is unsure of the batch, ever less so until the end. BatchNorm takes its statistics from
    the attacked batch, and dropout stays off.

    Parameters
    ----------
    eps, norm, bounds
        The threat, as for an attack, in l2 or l-infinity.
    alpha
        IBP's weight. 1 is plain IBP training, whose proofs are the quickest. Less keeps more
        accuracy, and leaves more to `verify`.
    steps
        Of the attack on each batch. With 0, the clean loss takes its place.
    ramp
        The share of training over which the budget grows.
    precision
        "half" computes in bfloat16 where the device has it, for inputs that survive its 8 bits.

    Examples
    --------
    >>> import torch
    >>> from robnb import training, verification
    >>> model, x, y = torch.nn.Linear(4, 2), torch.rand(8, 4), torch.arange(8) % 2
    >>> losses = training.fit(model, x, y, loss=verification.CertifiedLoss(0.1))
    """

    eps: float
    norm: float = math.inf
    bounds: Bounds = (0, 1)
    alpha: float = 0.5
    steps: int = 1
    ramp: float = 0.3
    precision: str = "given"
    _caution: float = field(default=0.0, init=False, repr=False)
    capturable = False  # The budget changes at each step.

    def __post_init__(self) -> None:
        if self.norm not in (2, math.inf):
            raise ValueError(f'norm must be 2 or float("inf"), not {self.norm!r}')
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, not {self.eps}")
        for name in "alpha", "ramp":
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must lie between 0 and 1, not {getattr(self, name)}")
        if self.precision not in ("given", "half"):
            raise ValueError(f"precision must be given or half, not {self.precision!r}")
        whole_number("steps", self.steps, 0)

    @cached_property
    def _read(self) -> list[Any]:
        """The last model and its graph. As a field, it would enter the key of a saved training."""
        return []

    def at(self, share: float) -> "CertifiedLoss":
        """Return the loss for the step at which that share of training is done."""
        grown = min(share / self.ramp, 1) if self.ramp else 1
        now = copy.copy(self)
        vars(now).update(eps=self.eps * grown**2 * (3 - 2 * grown), _caution=4 * (1 - share) ** 2)
        vars(now).update(_read=self._read)
        return now

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # Bounds are in the boxes' own type.
            graph = self._graph(model, x)
            y, attacked = check_labels(y, graph.outputs), x
            if self.steps:
                attacked = hardest(model, x, y, self.eps, self.norm, self.bounds, self.steps)
            else:
                check_threat(x, y, as_tensor(self.eps), self.norm, self.bounds)
            halved = self.precision == "half" and half_type(x.device) != torch.float32
            dtype = torch.bfloat16 if halved else x.dtype
            logits, statistics = graph.training_pass(attacked.to(dtype))
            spec = propagation.margins(y, graph.outputs).to(x)
            box = Ball.around(x, self.eps, math.inf, self.bounds).corners
            ball = (x.to(dtype), self.eps) if self.norm == 2 else None
            proved, _ = propagation.intervals(
                graph, box[0].to(dtype), box[1].to(dtype), spec, statistics, ball=ball
            )
            reached = functional.cross_entropy(logits.to(x), y, reduction="none")
            bounded = functional.pad(-proved.to(x), (1, 0)).logsumexp(1)
            sureness = (-reached.detach()).exp().mean()
            return reached.lerp(bounded, self.alpha * sureness**self._caution).mean()

    def _graph(self, model: nn.Module, x: Tensor) -> propagation.Graph:
        """Read the model once for all steps, which share `_read`."""
        place = model, x.device, x.dtype, x.shape[1:]
        if self._read and self._read[0] == place:
            self._read[1] = self._read[1].current()
        else:
            self._read[:] = place, propagation.read(model, x)
        return self._read[1]
