"""The paper's baseline: a Bayesian neural network, approximated by dropout at test time."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from robnb.generative.networks import convolutional_trunk
from robnb.runtime import whole_number


class DropoutClassifier(nn.Module):
    """Averages the class probabilities of `samples` dropout masks, even in evaluation mode.

    In training mode it uses one mask, so `training.fit` trains it as an ordinary dropout network.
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
    ) -> None:
        super().__init__()
        self.samples, self.rate = whole_number("samples", samples), rate
        self.trunk = (
            convolutional_trunk(input_shape, channels, hidden)
            if channels
            else nn.Sequential(nn.Linear(math.prod(input_shape), hidden), nn.ReLU())
        )
        self.middle, self.last = nn.Linear(hidden, hidden // 2), nn.Linear(hidden // 2, classes)

    def forward(self, x: Tensor) -> Tensor:
        """Return log p(y | x), of shape (batch, classes)."""
        draws = 1 if self.training else self.samples
        features = self.trunk(x.flatten(1)).expand(draws, -1, -1)
        features = self.middle(functional.dropout(features, self.rate)).relu()
        logits = self.last(functional.dropout(features, self.rate))
        return logits.log_softmax(-1).logsumexp(0) - math.log(draws)
