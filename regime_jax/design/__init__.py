"""Ways of choosing comparisons, one to a file."""
