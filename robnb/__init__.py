"""An executable book on adversarial robustness, and the code behind it."""

__version__ = "0.5.0"
