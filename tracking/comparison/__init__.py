"""Traces of models and the comparison of two of them, on NumPy arrays alone."""

from gradvitals.tracking.comparison.result import Check, Comparison

__all__ = ["Check", "Comparison"]
