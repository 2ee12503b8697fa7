"""Classical and robust estimates of class means and their pooled covariance."""
