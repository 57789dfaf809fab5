"""A model's input, without Spark: its schema, and the step from raw values to features."""
