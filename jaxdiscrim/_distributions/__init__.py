"""The `Distribution` interface, and distributions made of rows or points."""
