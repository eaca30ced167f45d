"""Timings from elsewhere, turned into a saved run."""
