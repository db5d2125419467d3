"""The time model: from a dry run's trace to a launch's time on a card. It knows no kernel, and needs no torch."""

from rooflab.predict.model import TERMS, Estimate, estimate
from rooflab.predict.prediction import predicted

__all__ = ["TERMS", "Estimate", "estimate", "predicted"]
