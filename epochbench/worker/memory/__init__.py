"""Forecasts a case's memory from steps on fake tensors. docs/large-models.md gives the method."""
