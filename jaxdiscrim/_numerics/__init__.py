"""Numerical primitives with no dependency on statistical models."""
