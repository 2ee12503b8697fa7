"""Reading and validating tables, labels and settings."""
