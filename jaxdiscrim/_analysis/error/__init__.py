"""The error rate of a rule, and the Bayes rule."""
