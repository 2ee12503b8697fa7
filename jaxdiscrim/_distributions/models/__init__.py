"""Population models, from which samples can be drawn."""
