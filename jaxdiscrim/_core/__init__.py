"""Pytrees, failure codes, tracing state and text formatting."""
