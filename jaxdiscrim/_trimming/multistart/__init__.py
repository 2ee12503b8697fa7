"""The global search over the starts of the concentration loop."""
