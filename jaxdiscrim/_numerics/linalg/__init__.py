"""Matrix factorizations, whitening and eigenvalue constraints."""
