"""Analyses that differentiate the estimating equations of a procedure."""
