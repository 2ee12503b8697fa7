"""Stepwise selection of columns and merging of classes."""
