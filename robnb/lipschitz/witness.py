"""Lower bounds. Any input is one: the constant is at least the Jacobian's norm there."""

import torch
from torch import Tensor

from robnb.lipschitz.box import Box
from robnb.lipschitz.clock import Clock
from robnb.lipschitz.network import Network

REACH = 1 - 1e-5  # Points stay off the box's faces, on which a clamp has its kinks.


def near_centre(box: Box) -> Tensor:
    """Return a point beside the centre, since the centre itself often lies on a kink."""
    return box.at(0.01 * torch.ones_like(box.low).cumsum(0).sin_())


def climb(net: Network, box: Box, outputs: Tensor, steps: int, seed: int, clock: Clock) -> Tensor:
    """Search for an input with a steep Jacobian, from a random start for each of `outputs`.

    The norm is piecewise constant in the input, so its gradient is zero. Each gate's jump is
    therefore spread over a width, which shrinks as the search goes on.
    """
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.rand(len(outputs), len(box.low), generator=generator, device="cpu")
    offsets = (2 * offsets - 1).to(box.low)
    top, speed = net.rows()[outputs], torch.zeros_like(offsets)
    best, point = -1.0, box.centre
    for step in range(steps):
        x = box.at(offsets)
        z = net.preactivations(x)[:-1]
        gates = [layer.gate(v) for layer, v in zip(net.hidden, z, strict=True)]
        row, *g = net.gradients(gates, top)
        value, winner = row.abs().sum(1).max(0)
        if value > best:
            best, point = value.item(), x[winner]
        if not clock.left:
            break
        left = 1 - max(step / steps, clock.elapsed / clock.limit)
        # The norm's derivative in a gate is g times the tangent t along the signs of the row.
        h, pulls = row.sign(), []
        for layer, v, gate, gradient in zip(net.hidden, z, gates, g, strict=True):
            t = layer.weight.apply(h)
            width = v.std(0).mean() * (0.1 + left) + 1e-300
            soft = (v / width).sigmoid_()
            bend = (1 - layer.leak) / width * soft * (1 - soft)
            if layer.smooth is not None:
                bend = torch.where(layer.smooth, -2 * v.tanh() * gate, bend)
            h = gate * t
            pulls.append(gradient * t * bend)
        ascent = torch.zeros_like(top)
        for layer, gate, pull in reversed(list(zip(net.hidden, gates, pulls, strict=True))):
            ascent = layer.weight.T.apply(gate * ascent + pull)
        speed = 0.8 * speed + ascent
        offsets = (offsets + 0.3 * left * speed.sign()).clamp(-REACH, REACH)
    return point


def rounded(point: Tensor, box: Box, dtype: torch.dtype) -> Tensor:
    """Return `point` in `dtype`, rounded inwards where it would leave the box."""
    cast = point.to(dtype)
    outside = box.excludes(cast)
    return (
        torch.where(outside, cast.nextafter(box.centre.to(dtype)), cast) if outside.any() else cast
    )
