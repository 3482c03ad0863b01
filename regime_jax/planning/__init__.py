"""Plans, values and feature expectations, written once against a model's two maps."""
