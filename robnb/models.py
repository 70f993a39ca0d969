"""The book's networks. Each takes raw inputs and returns logits, so normalisation is a layer."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

__all__ = [
    "Normalise", "convnet", "mlp", "pooled_convnet", "resnet10", "resnet50", "resnet110", "vgg16",
]  # fmt: skip

CIFAR10_MOMENTS = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
IMAGENET_MOMENTS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    """Subtract a mean from each channel and divide by its deviation."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class Residual(nn.Module):
    """Two 3 x 3 convolutions beside a shortcut, the basic block of He et al. (2016)."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(inputs, outputs, stride), nn.ReLU(inplace=True),
            *_convolution(outputs, outputs),
        )  # fmt: skip
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, stride, 1) if reshapes else ())

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.branch(x) + self.shortcut(x))


def _convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def mlp(
    shape: Sequence[int] = (1, 28, 28), hidden: Sequence[int] = (128,), classes: int = 10
) -> nn.Sequential:
    """Return a ReLU network with the given hidden widths."""
    widths = [math.prod(shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def convnet(shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Sequential:
    """Return a small network of two strided convolutions and two dense layers."""
    channels, height, width = shape
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(),
        *mlp((32, height // 4, width // 4), (100,), classes),
    )  # fmt: skip


def pooled_convnet(
    shape: Sequence[int] = (1, 28, 28), classes: int = 10, width: int = 128
) -> nn.Sequential:
    """Return the ConvNet of the condensation papers, which pads digits to 32 pixels.

    It has three blocks of convolution, instance normalisation, ReLU and average pooling.
    """
    channels, *size = shape
    layers: list[nn.Module] = []
    for inputs in channels, width, width:
        padding = 3 if size == [28, 28] else 1
        layers += [nn.Conv2d(inputs, width, 3, padding=padding), nn.GroupNorm(width, width)]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
        size = [(side + 2 * padding - 2) // 2 for side in size]
    return nn.Sequential(*layers, *mlp((width, *size), (), classes))


def resnet10(classes: int = 10, width: int = 64) -> nn.Sequential:
    """Return a shallow, wide CIFAR-10 network that a GPU trains in seconds."""
    layers: list[nn.Module] = [Normalise(*CIFAR10_MOMENTS)]
    for inputs, outputs in itertools.pairwise([3, width, 2 * width, 4 * width]):
        layers += [*_convolution(inputs, outputs, 2), nn.ReLU(True), Residual(outputs, outputs)]
    return nn.Sequential(*layers, *_head(4 * width, classes))


def resnet110(classes: int = 10) -> nn.Sequential:
    """Return the CIFAR-10 network of the smoothing papers: three stages of 18 residual blocks."""
    layers = [Normalise(*CIFAR10_MOMENTS), *_convolution(3, 16), nn.ReLU(True)]
    for inputs, outputs in itertools.pairwise([16] * 19 + [32] * 18 + [64] * 18):
        layers.append(Residual(inputs, outputs, stride=outputs // inputs))
    model = nn.Sequential(*layers, *_head(64, classes))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model


def vgg16(classes: int = 10) -> nn.Sequential:
    """Return VGG-16 for CIFAR-10, with batch normalisation and one dense hidden layer."""
    import torchvision

    body = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"], batch_norm=True)
    return nn.Sequential(Normalise(*CIFAR10_MOMENTS), *body, *mlp((512,), (512,), classes))


def resnet50() -> nn.Sequential:
    """Return the ImageNet network of the smoothing papers, untrained."""
    import torchvision

    return nn.Sequential(Normalise(*IMAGENET_MOMENTS), torchvision.models.resnet50())
