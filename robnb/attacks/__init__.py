"""Attacks: searches for a small change to an input that makes a classifier wrong."""

from robnb.attacks.bounded import Options, fgsm, mim, pgd, spsa
from robnb.attacks.evaluation import margins, transfer, worst_case
from robnb.attacks.minimal import Nearest, cw, smallest_distance
from robnb.attacks.objectives import Evading, cross_entropy, feature_matching, margin
from robnb.attacks.training import AdversarialLoss, black_box, grey_box

__all__ = [
    "AdversarialLoss", "Evading", "Nearest", "Options", "black_box", "cross_entropy", "cw",
    "feature_matching", "fgsm", "grey_box", "margin", "margins", "mim", "pgd", "smallest_distance",
    "spsa", "transfer", "worst_case",
]  # fmt: skip
