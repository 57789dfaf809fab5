"""Training on Spark: cached blocks, the `jobs` and `resident` transports, and recovery."""
