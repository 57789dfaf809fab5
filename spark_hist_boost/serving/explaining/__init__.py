"""What a fitted model's predictions depend on. `ml/explaining.py` runs this on a cluster."""
