"""Choosing the number of clusters and the fraction to trim."""
