"""Estimates cases' memory and speed from one traced step. docs/planning.md gives the method.

One process takes a step on fake tensors, at two batch sizes. A block that repeats an earlier one is
skipped, and tokens are spread evenly over experts. Each engine then does arithmetic on that trace,
for its memory and its traffic.
"""
