"""Sample sizes for any procedure, from a distance, a model or pilot data."""
