"""Finds the slow device and the slow link of a cluster. It runs in the leader."""
