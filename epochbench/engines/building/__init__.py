"""Builds a workload's network and optimizer, before any engine wraps them."""
