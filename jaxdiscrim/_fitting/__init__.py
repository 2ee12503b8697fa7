"""The `Procedure` interface, and fitting a procedure to a sample or a model."""
