"""Runs a training script as it is, and watches it through torch's hooks. See docs/scripts.md."""
