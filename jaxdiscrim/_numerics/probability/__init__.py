"""Distribution functions, quadrature rules and low-discrepancy points."""
