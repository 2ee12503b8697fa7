"""Normal probabilities and moments of polytopes, quadrics and cells."""
