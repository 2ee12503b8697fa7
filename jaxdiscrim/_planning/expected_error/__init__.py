"""The expected error of a linear discriminant at finite sample sizes."""
