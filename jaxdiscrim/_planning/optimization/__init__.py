"""Sample sizes, and the allocation of a budget."""
