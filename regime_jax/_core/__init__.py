"""What every kernel shares: checks, tracing, batching and linear algebra."""
