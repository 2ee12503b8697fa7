"""Logistic discrimination."""
