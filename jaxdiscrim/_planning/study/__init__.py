"""A planned study of two normal classes, and grids of them."""
