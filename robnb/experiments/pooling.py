"""The condensation ConvNet's normalisation, ReLU and pooling as one step, for a CPU.

PyTorch's three layers take several times as long as the convolutions between them. Here each image
stays in the cache, and each loop runs along a whole row of pixels and channels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robnb.core.compiled import compiled

_IMAGES, _ROWS, _ROW = "float32[:, :, ::1]", "float32[:, ::1]", "float32[::1]"
_REORDERED = {"fastmath": {"reassoc", "contract"}}


@compiled(f"void({_ROW}, int64)", **_REORDERED)
def _per_channel(row: np.ndarray, channels: int) -> None:
    """Replace each entry of a row by the sum of its channel."""
    for start in range(channels, len(row), channels):
        for c in range(channels):
            row[c] += row[start + c]
    for start in range(channels, len(row), channels):
        for c in range(channels):
            row[start + c] = row[c]


@compiled(f"void({_IMAGES}, {_ROW}, {_ROW}, int64, float32, {_IMAGES}, {_IMAGES})", **_REORDERED)
def _forward(
    x: np.ndarray,
    gain: np.ndarray,
    bias: np.ndarray,
    channels: int,
    eps: float,
    out: np.ndarray,
    saved: np.ndarray,
) -> None:
    count, height, length = x.shape
    share, zero = np.float32(channels / (height * length)), np.float32(0)
    both = np.empty(length, np.float32)
    for n in range(count):
        mean, inverse, scale = saved[n, 0], saved[n, 1], saved[n, 2]
        for h in range(height):
            for i in range(length):
                mean[i] += x[n, h, i] * share
        _per_channel(mean, channels)
        for h in range(height):
            for i in range(length):
                inverse[i] += (x[n, h, i] - mean[i]) ** 2 * share
        _per_channel(inverse, channels)
        for i in range(length):
            inverse[i] = np.float32(1) / np.sqrt(inverse[i] + eps)
            scale[i] = gain[i] * inverse[i]
        for h in range(height // 2):
            upper, lower = x[n, 2 * h], x[n, 2 * h + 1]
            for i in range(length):
                both[i] = max((upper[i] - mean[i]) * scale[i] + bias[i], zero)
                both[i] += max((lower[i] - mean[i]) * scale[i] + bias[i], zero)
            for start in range(0, length // 2, channels):
                into, pair = out[n, h, start:], both[2 * start :]
                right = pair[channels:]
                for c in range(channels):
                    into[c] = (pair[c] + right[c]) * np.float32(0.25)


@compiled(f"void({_IMAGES}, {_ROW}, int64, {_IMAGES}, {_IMAGES}, {_IMAGES}, {_ROWS})", **_REORDERED)
def _backward(
    x: np.ndarray,
    bias: np.ndarray,
    channels: int,
    saved: np.ndarray,
    given: np.ndarray,
    out: np.ndarray,
    totals: np.ndarray,
) -> None:
    count, height, length = x.shape
    share, zero = np.float32(channels / (height * length)), np.float32(0)
    spread = np.empty(length, np.float32)
    for n in range(count):
        mean, inverse, scale = saved[n, 0], saved[n, 1], saved[n, 2]
        of_gain, of_bias = np.zeros(length, np.float32), np.zeros(length, np.float32)
        for h in range(height):
            for start in range(0, length // 2 * (1 - h % 2), channels):
                pooled, pair = given[n, h // 2, start:], spread[2 * start :]
                right = pair[channels:]
                for c in range(channels):
                    pair[c] = right[c] = pooled[c] * np.float32(0.25)
            for i in range(length):
                centred, value = x[n, h, i] - mean[i], spread[i]
                slope = value if centred * scale[i] + bias[i] > 0 else zero
                out[n, h, i] = slope
                of_gain[i] += slope * centred * inverse[i]
                of_bias[i] += slope
        _per_channel(of_gain, channels)
        _per_channel(of_bias, channels)
        totals[0] += of_gain[:channels]
        totals[1] += of_bias[:channels]
        for h in range(height):
            for i in range(length):
                standard = (x[n, h, i] - mean[i]) * inverse[i]
                shared = (of_bias[i] + standard * of_gain[i]) * share
                out[n, h, i] = (out[n, h, i] - shared) * scale[i]


def _rows(images: Tensor) -> Tensor:
    return images.detach().permute(0, 2, 3, 1).float().contiguous().flatten(2)


def _images(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(2, (-1, channels)).permute(0, 3, 1, 2)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        count, channels, height, width = x.shape
        rows, gains, biases = _rows(x), gain.detach().repeat(width), bias.detach().repeat(width)
        out = rows.new_empty(count, height // 2, width // 2 * channels)
        saved = rows.new_zeros(count, 3, width * channels)
        given = rows.numpy(), gains.numpy(), biases.numpy()
        _forward(*given, channels, eps, out.numpy(), saved.numpy())
        ctx.save_for_backward(rows, biases, saved)
        return _images(out, channels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (rows, biases, saved), channels = ctx.saved_tensors, gradient.shape[1]
        out, totals = torch.empty_like(rows), rows.new_zeros(2, channels)
        rest = (part.numpy() for part in (saved, _rows(gradient), out, totals))
        _backward(rows.numpy(), biases.numpy(), channels, *rest)
        return _images(out, channels), totals[0], totals[1], None


class NormalisedPool(nn.GroupNorm):
    """Instance normalisation, ReLU and the mean of each 2 x 2 square, with no second derivative."""

    def forward(self, x: Tensor) -> Tensor:
        even = not (x.shape[2] % 2 or x.shape[3] % 2)
        if x.is_cpu and even and len(x) and self.weight.dtype == torch.float32:
            return _Fused.apply(x, self.weight, self.bias, self.eps)
        return nn.functional.avg_pool2d(super().forward(x).relu(), 2)


def fused(network: nn.Sequential) -> nn.Sequential:
    """Return a `models.pooled_convnet` with the same weights, and each such step as one layer."""
    layers: list[nn.Module] = []
    for layer in network:
        if isinstance(layer, nn.GroupNorm):
            layers.append(NormalisedPool(layer.num_groups, layer.num_channels, layer.eps))
            layers[-1].load_state_dict(layer.state_dict())
        elif not isinstance(layer, nn.ReLU | nn.AvgPool2d):
            layers.append(layer)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)
