"""Reject inputs that a classifier's own probabilities mark as unusual."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robnb.core.arguments import Array, as_tensor, check_finite, check_labels
from robnb.core.contract import examined
from robnb.core.devices import placement
from robnb.core.seeds import seeded

KINDS = "marginal", "logit", "kl", "tv"


class Detector:
    """Rejects an input whose score is above a threshold, which `fit` sets on clean inputs.

    Parameters
    ----------
    model
        Returns logits (batch, classes). The first two kinds need a `LatentClassifier` or a `Fusion`
        with a density for x.
    kind
        With c the predicted class, the score is -log p(x) for "marginal", -log p(x, c) for "logit",
        and for "kl" and "tv" a divergence between class c's usual probabilities and this input's.
    fpr
        About this share of fresh clean inputs is rejected.

    Examples
    --------
    >>> from robnb import data, generative
    >>> x, y = data.load("digits", count=200)
    >>> model = generative.LatentClassifier("GBZ")
    >>> generative.Detector(model, "marginal").fit(x).rejects(1 + x[:2])
    tensor([True, True])
    """

    def __init__(self, model: nn.Module, kind: str = "marginal", fpr: float = 0.05) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
        if not 0 < fpr < 1:
            raise ValueError(f"fpr must lie strictly between 0 and 1, not {fpr}")
        if kind in KINDS[:2] and not getattr(model, "has_density", False):
            raise ValueError(f"model has no density for x, which kind {kind!r} needs: use kl or tv")
        self.model, self.kind, self.fpr = model, kind, fpr
        self.usual = self.thresholds = torch.empty(0)

    def fit(
        self, x: Array, y: Array | None = None, rule: str = "predicted", seed: int = 0
    ) -> "Detector":
        """Set the thresholds from clean inputs that the model was not trained on.

        Inputs are grouped by their predicted class, and a class with too few takes the threshold of
        all together. The paper's `rule`, "paper", groups training inputs by their true label `y`.
        Its mistakes then inflate the thresholds, and the rate is no longer `fpr`.
        """
        if rule not in ("predicted", "paper") or (rule == "paper" and y is None):
            raise ValueError(f"rule must be predicted, or paper together with y, not {rule!r}")
        if y is not None and len(as_tensor(y)) != len(as_tensor(x)):
            raise ValueError("x and y must have one length")
        with self._sampling(as_tensor(x), seed, "calibration") as batches:
            logs = torch.cat(list(batches))
        return self.calibrate(logs, as_tensor(y) if rule == "paper" and y is not None else None)

    def calibrate(self, logs: Tensor, y: Tensor | None = None) -> "Detector":
        """Do as `fit`, given the model's `log_joint` of the inputs, or else its logits.

        Several detectors can then share one pass. With `y`, the rule is the paper's.
        """
        logs = logs.to(placement(self.model, logs)[0], torch.float64)
        classes = logs.shape[1]
        groups = logs.argmax(1) if y is None else check_labels(y.to(logs.device), classes)
        if self._rank(len(logs)) > len(logs):
            raise ValueError(
                f"x must hold {math.ceil(1 / self.fpr) - 1} inputs or more for this fpr"
            )
        members = torch.eye(classes).to(logs)[groups]
        totals = members.T @ logs.softmax(1) + 1e-9 * torch.eye(classes).to(logs)
        self.usual = totals / totals.sum(1, keepdim=True)
        scores = self.score(logs, groups)

        def threshold(own: Tensor) -> Tensor:
            pooled = self.kind == "marginal" or self._rank(len(own)) > len(own)
            among = scores if pooled else own
            return among.kthvalue(self._rank(len(among))).values

        self.thresholds = torch.stack([threshold(scores[groups == c]) for c in range(classes)])
        return self

    def _rank(self, count: int) -> int:
        """A fresh score is above the one of this rank with probability `fpr` at most."""
        return math.ceil((count + 1) * (1 - self.fpr) - 1e-9)

    def score(self, logs: Tensor, label: Tensor) -> Tensor:
        """Return how unusual each input is for its `label`, given its log-probabilities."""
        if self.kind == "marginal":
            return -logs.logsumexp(1)
        if self.kind == "logit":
            return -logs.gather(1, label[:, None])[:, 0]
        usual = self.usual[label]
        if self.kind == "kl":
            return (usual.xlogy(usual) - usual * logs.log_softmax(1)).sum(1)
        return (usual - logs.softmax(1)).abs().sum(1) / 2

    def excess(self, x: Tensor, label: Tensor) -> Tensor:
        """Return the score minus the threshold, with its gradient, for `attacks.Evading`."""
        return self._excess(_logs(self.model, x), label)

    def judge(self, x: Array, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Return each input's predicted class and whether it is rejected, from the same draw."""
        x, labels, excesses = as_tensor(x), [], []
        with self._sampling(x, seed, "detection") as batches:
            for logs in batches:
                labels.append(logs.argmax(1))
                excesses.append(self._excess(logs, labels[-1]))
        return torch.cat(labels).to(x.device), ~(torch.cat(excesses) <= 0).to(x.device)

    def rejects(self, x: Array, seed: int = 0) -> Tensor:
        """Return a boolean for each input."""
        return self.judge(x, seed)[1]

    def _excess(self, logs: Tensor, label: Tensor) -> Tensor:
        if not len(self.thresholds):
            raise ValueError("the detector has no thresholds yet: call fit first")
        return self.score(logs, label) - self.thresholds[label]

    @contextmanager
    def _sampling(self, x: Tensor, seed: int, purpose: str) -> Iterator[Iterator[Tensor]]:
        """Yield the log-probabilities of `x`, as batches."""
        check_finite("x", x)
        with examined(self.model, x) as seen, seeded(seed, purpose, seen.device), torch.no_grad():
            if seen.outputs == 1:
                raise ValueError("model must return logits for two classes or more")
            yield (_logs(seen.model, part) for part in x.split(500))


def _logs(model: nn.Module, x: Tensor) -> Tensor:
    # Confident probabilities round to 1 in float32, and their scores would then tie.
    return getattr(model, "log_joint", model)(x.to(*placement(model, x), copy=True)).double()
