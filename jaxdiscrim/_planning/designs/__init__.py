"""Sampling designs with missing entries, and their estimators."""
