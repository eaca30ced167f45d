"""Replays a script: its ranks record a few steps, and the same script repeats them at 1x1."""
