"""Where a model is built and called, and where a schedule starts."""
