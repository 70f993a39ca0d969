"""The networks inside a latent-variable classifier. Their inputs broadcast against each other."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from robnb.core.kernels import VECTOR, Linear
from robnb.core.precision import cpu_bfloat16

CACHED = 128  # Images whose activations a processor's cache can hold.


class Factor(nn.Module):
    """A network of the variables `sizes`, with `depth` hidden layers and then `head`.

    Its first layer has a block for each variable, where one might concatenate them. So a parent
    that is the same for all draws or classes is multiplied only once. `trunk` reads x first.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        hidden: int,
        head: nn.Module,
        depth: int = 1,
        trunk: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.trunk, self.hidden = trunk or nn.Identity(), hidden
        self.blocks = nn.ModuleDict(
            {
                name: Linear(size, hidden, bias=i == 0)
                for i, (name, size) in enumerate(sizes.items())
            }
        )
        layers = [layer for _ in range(depth - 1) for layer in (Linear(hidden, hidden), nn.ReLU())]
        self.rest = nn.Sequential(nn.ReLU(), *layers, head)

    def forward(self, values: Mapping[str, Tensor]) -> Tensor:
        total: Tensor | float = 0.0
        for name in sorted(self.blocks, key=lambda name: values[name].shape[:-1].numel()):
            value = self.trunk(values[name]) if name == "x" else values[name]
            total = total + self.blocks[name](value)
        return self.rest(total)


class OnImages(nn.Module):
    """Apply `layers` to flat vectors with any leading axes, viewed as images of `shape`."""

    def __init__(self, shape: Sequence[int], layers: Sequence[nn.Module], bfloat16: bool) -> None:
        super().__init__()
        self.shape, self.layers, self.mixed = tuple(shape), nn.Sequential(*layers), bfloat16

    def forward(self, flat: Tensor) -> Tensor:
        images, outputs = flat.reshape(-1, *self.shape), []
        with cpu_bfloat16(self.mixed):
            for part in images.split(CACHED) if flat.is_cpu else [images]:
                output = self.layers(part.to(memory_format=torch.channels_last))
                outputs.append(output.flatten(1).to(flat.dtype))
        return torch.cat(outputs).unflatten(0, flat.shape[:-1])


class Doubling(nn.ConvTranspose2d):
    """A transposed 5 x 5 convolution of stride 2, whose output has the shape `after`.

    A few output channels would leave most of a processor's vector idle. So each 4 x 4 block of the
    output is then computed as the 16 channels of an ordinary convolution, which has the same sums.
    """

    def __init__(self, channels: int, after: Sequence[int]) -> None:
        super().__init__(channels, after[0], 5, 2, 2, (1 - after[1] % 2, 1 - after[2] % 2))
        self.size = tuple(after[1:])
        nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.out_channels > VECTOR // 4 or x.shape[2] % 2 or x.shape[3] % 2:
            y = functional.conv_transpose2d(x, self.weight, None, 2, 2, self.output_padding)
        else:  # Pixel r of a block meets input j of its window through the tap r - 2j + 4.
            taps = functional.pad(self.weight, (2, 3, 2, 3)).unfold(2, 4, 2).unfold(3, 4, 2)
            weight = taps.flip(2, 3).permute(1, 4, 5, 0, 2, 3).flatten(0, 2)
            y = functional.pixel_shuffle(functional.conv2d(x, weight, None, 2, 1), 4)
            y = y[..., : self.size[0], : self.size[1]].contiguous()
        assert self.bias is not None  # With it, oneDNN takes six times as long for some sizes.
        return y.add_(self.bias.to(y.dtype)[:, None, None])


def _shapes(shape: Sequence[int], channels: Sequence[int]) -> list[tuple[int, ...]]:
    """Return an image's shape, and its shape after each convolution of stride 2."""
    halved = [(c, *(math.ceil(s / 2**i) for s in shape[1:])) for i, c in enumerate(channels, 1)]
    return [tuple(shape), *halved]


def convolutional_trunk(
    shape: Sequence[int], channels: Sequence[int], hidden: int, bfloat16: bool
) -> nn.Module:
    """Return 5 x 5 convolutions of stride 2, and then a dense layer."""
    shapes, layers = _shapes(shape, channels), list[nn.Module]()
    for before, after in itertools.pairwise(shapes):
        layers += [nn.Conv2d(before[0], after[0], 5, 2, 2), nn.ReLU(inplace=True)]
    dense = Linear(math.prod(shapes[-1]), hidden)
    return nn.Sequential(OnImages(shape, layers, bfloat16), dense, nn.ReLU())


def convolutional_head(
    shape: Sequence[int], channels: Sequence[int], hidden: int, bfloat16: bool
) -> nn.Module:
    """Return the trunk's mirror image, which turns a hidden layer into a flat image."""
    shapes, layers = _shapes(shape, channels)[::-1], list[nn.Module]()
    for before, after in itertools.pairwise(shapes):
        layers += [nn.ReLU(inplace=bool(layers)), Doubling(before[0], after)]
    dense = Linear(hidden, math.prod(shapes[0]))
    return nn.Sequential(dense, OnImages(shapes[0], layers, bfloat16))
