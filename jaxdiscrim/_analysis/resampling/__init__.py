"""Analyses that refit a procedure many times."""
