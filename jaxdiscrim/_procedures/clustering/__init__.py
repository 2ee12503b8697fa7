"""Trimmed k-means and TCLUST."""
