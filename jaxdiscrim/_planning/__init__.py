"""The expected error of a linear discriminant, and planning a study with it."""
