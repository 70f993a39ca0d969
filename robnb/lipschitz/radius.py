"""How far an input can move before its prediction may change."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robnb.lipschitz.backward import bound_gradients
from robnb.lipschitz.box import Box, Limits, around
from robnb.lipschitz.clock import Clock
from robnb.lipschitz.forward import localise
from robnb.lipschitz.network import Network
from robnb.lipschitz.reading import Model, read
from robnb.lipschitz.record import MARGIN
from robnb.runtime import Array, as_tensor, progress

TOLERANCE = 0.01  # The search stops when it has the largest provable radius to within this share.


@torch.no_grad()
def certified_radius(
    model: Model,
    x: Array,
    max_eps: float,
    norm: float = math.inf,
    bounds: Limits = None,
    time_limit: float = 10,
) -> Tensor:
    """Return a radius for each input, up to `max_eps`, within which its prediction cannot change.

    `norm` is infinity or 2, inputs stay within `bounds`, and `time_limit` applies to each input.
    A margin m between two logits, whose gradient has a dual norm of at most L, survives a move of
    m / L. On a linear model that is the distance to the boundary.
    """
    x = as_tensor(x)
    if norm not in (2, math.inf):
        raise ValueError(f"norm must be 2 or infinity, not {norm!r}")
    if not 0 <= max_eps < math.inf:
        raise ValueError(f"max_eps must be finite and at least 0, not {max_eps!r}")
    net = read(model, x)
    if (classes := len(net.last.bias)) < 2:
        raise ValueError("model must return at least two logits to have a prediction")
    eye = torch.eye(classes, dtype=torch.float64, device=net.device)
    radii = torch.zeros(len(x), dtype=torch.float64, device=x.device)
    with progress(len(x), "Certifying", "input") as bar:
        for i, row in enumerate(x.split(1) if len(x) else ()):
            clock, point = Clock(time_limit), around(net, row, 0.0, bounds).low
            label = net.preactivations(point)[-1].argmax()
            margins = net.combined((eye[label] - eye)[eye[label] == 0])
            best, eps, failed = 0.0, float(max_eps), float(max_eps)
            for _ in range(40):  # A smaller box has a smaller constant, but caps the radius.
                box = around(net, row, eps, bounds)
                box = replace(box, ball=(point, eps)) if norm == 2 else box
                radius = _radius(margins, point, box, eps, norm, clock)
                best, failed = max(best, radius), eps if radius < eps else failed
                if failed <= best * (1 + TOLERANCE) or not clock.left:
                    break
                eps = math.sqrt(best * failed) if best else failed / 4
            radii[i] = best
            bar.update()
    return radii


def _radius(
    margins: Network, point: Tensor, box: Box, eps: float, norm: float, clock: Clock
) -> float:
    """Return the radius, `eps` at most, that the bounds on this box prove."""
    local = localise(margins, box, clock)
    at_point = margins.preactivations(point)[-1]
    # The forward bounds may show directly that a margin stays positive.
    at_risk = local.lowest_outputs() <= MARGIN * at_point
    if not at_risk.any():
        return eps
    g = bound_gradients(local, clock, outputs=at_risk.nonzero()[:, 0])
    slopes = g.norm if norm == math.inf else torch.maximum(-g.low[0], g.high[0]).norm(dim=1)
    reach = (at_point[at_risk] / slopes).nan_to_num(0.0).min().item()
    return min(eps, max(reach, 0.0) * (1 - MARGIN))
