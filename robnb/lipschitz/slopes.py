"""Slope optimisation (Xu et al., 2021): each bound chooses its own lower line for every ReLU."""

from contextlib import suppress

import torch
from torch import Tensor

from robnb.lipschitz.clock import OutOfTime
from robnb.lipschitz.matrices import Index, take, written_out
from robnb.lipschitz.substitution import Chain, Stage

STEPS, RATE, DECAY = 20, 0.5, 0.98  # Adam's settings in the authors' code.


def optimise_slopes(
    chain: Chain, z: Stage, wanted: Tensor, bends: list[tuple[Tensor, Tensor]]
) -> None:
    """Narrow the bounds on the `wanted` entries of z.

    For each earlier layer, `bends` holds the weight of relu(z) in each unstable activation, and the
    slope of the line below that ReLU. Any slope in [0, 1] is valid, so every step gives a bound.
    """
    if not any(bend.any() for bend, _ in bends):
        return
    with suppress(OutOfTime), torch.enable_grad():
        for rows in z.groups(wanted, 128):
            block, offset = z.blocks(rows), z.offset[0, rows]
            A = written_out(block, len(rows), offset)
            above, below = _descend(chain, torch.cat([A, -A])[:, None], block.columns, bends).chunk(
                2
            )
            z.low[0, rows] = torch.maximum(z.low[0, rows], offset - below)
            z.high[0, rows] = torch.minimum(z.high[0, rows], offset + above)


def _descend(chain: Chain, A: Tensor, columns: Index, bends: list[tuple[Tensor, Tensor]]) -> Tensor:
    slopes: dict[int, Tensor] = {}

    def turn(depth: int, A: Tensor, columns: Index) -> Tensor:
        bend, start = (take(part, columns) for part in bends[depth])
        if depth not in slopes:
            slopes[depth] = start.expand_as(A).clone().requires_grad_()
        return (slopes[depth] - start) * (A * bend).clamp(max=0)

    best = torch.full_like(A.sum((1, 2)), torch.inf)
    moments: dict[int, tuple[Tensor, Tensor]] = {}
    for step in range(1, STEPS + 1):
        bound = chain.upper(A, columns, len(bends), turn)[:, 0]
        best = torch.minimum(best, bound.detach())
        gradients = torch.autograd.grad(bound.sum(), list(slopes.values()))
        # Adam is written out because importing torch.optim would take a second of the time limit.
        for (depth, slope), gradient in zip(slopes.items(), gradients, strict=True):
            mean, square = moments.get(depth, (gradient, gradient**2))
            mean, square = moments[depth] = (
                mean.lerp(gradient, 0.1),
                square.lerp(gradient**2, 0.001),
            )
            slope.data.addcdiv_(mean, square.sqrt() + 1e-12, value=-RATE * DECAY**step).clamp_(0, 1)
    return best
