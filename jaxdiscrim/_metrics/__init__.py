"""The error of a rule under a distribution, and bounds on it."""
