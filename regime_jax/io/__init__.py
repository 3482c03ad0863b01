"""Files: atomic writes, saved arrays, and CSV tables."""
