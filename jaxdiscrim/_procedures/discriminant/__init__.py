"""Linear discriminant analysis, its robust form, and indicator regression."""
