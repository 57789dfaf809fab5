"""The Spark ML face: params, column checks, estimators, models and persistence."""
