"""Distances from rows to centres, and the nearest centre of each row."""
