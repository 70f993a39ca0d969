"""Classifiers that model their inputs, and their detectors (Li, Bradshaw and Sharma, ICML 2019)."""

from robnb.generative.classifier import PARENTS, LatentClassifier, fit
from robnb.generative.detection import Detector
from robnb.generative.dropout import DropoutClassifier

__all__ = ["PARENTS", "Detector", "DropoutClassifier", "LatentClassifier", "fit"]
