"""Estimates cases' memory and speed from one traced step. docs/planning.md gives the method."""
