"""What a fitted model's predictions depend on. `ml/scoring/explaining.py` runs this on Spark."""
