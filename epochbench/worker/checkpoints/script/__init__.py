"""Traces a script around its own checkpoint."""
