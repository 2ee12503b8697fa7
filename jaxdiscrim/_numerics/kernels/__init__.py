"""Reductions, selection and gathers over many rows."""
