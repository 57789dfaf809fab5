"""Trained trees: the ensemble, prediction, SHAP and other libraries' formats."""
