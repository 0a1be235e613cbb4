"""Networks that predict noise of unit variance."""
