"""The paper's baseline: a Bayesian neural network, approximated by dropout at test time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robnb.core.arguments import whole_number
from robnb.generative.networks import convolutional_trunk


def _drop(x: Tensor, rate: float) -> Tensor:
    """Dropout from 16 random bits a unit. On a CPU, PyTorch's own takes several times as long."""
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device)
    bits = words.random_(-(2**63), None).view(torch.int16)[: x.numel()].view(x.shape)
    kept = bits >= round(2**16 * rate) - 2**15
    return x * kept.to(x.dtype).div_(1 - rate)


class DropoutClassifier(nn.Module):
    """Averages the class probabilities of `samples` dropout masks, even in evaluation mode.

    In training mode it uses one mask, so `training.fit` trains it as an ordinary dropout network.
    `channels` and `bfloat16` are as in `LatentClassifier`.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        samples: int = 10,
        *,
        rate: float = 0.3,
        hidden: int = 512,
        channels: Sequence[int] = (),
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= rate <= 0.999:
            raise ValueError(f"rate must lie between 0 and 0.999, not {rate}")
        self.samples, self.rate = whole_number("samples", samples), rate
        self.trunk = (
            convolutional_trunk(input_shape, channels, hidden, bfloat16)
            if channels
            else nn.Sequential(nn.Linear(math.prod(input_shape), hidden), nn.ReLU())
        )
        self.middle, self.last = nn.Linear(hidden, hidden // 2), nn.Linear(hidden // 2, classes)

    def forward(self, x: Tensor) -> Tensor:
        """Return log p(y | x), of shape (batch, classes)."""
        draws = 1 if self.training else self.samples
        features = self.trunk(x.flatten(1)).expand(draws, -1, -1)
        features = self.middle(_drop(features, self.rate)).relu()
        logits = self.last(_drop(features, self.rate))
        return logits.log_softmax(-1).logsumexp(0) - math.log(draws)
