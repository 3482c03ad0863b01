"""A whole run: the stages composed, and scored against the truth."""
