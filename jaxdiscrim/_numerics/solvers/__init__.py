"""Root finding, convex minimization and linear assignment."""
