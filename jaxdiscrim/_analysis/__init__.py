"""Analyses of any procedure. No module here depends on a specific procedure."""
