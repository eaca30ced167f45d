"""Replays a script: its ranks record a few steps, and the same script repeats them at 1x1.

At the same global batch, the script at 1x1 gets all ranks' samples as one batch, and dropout and
batch norm act on each rank's rows as they did there. Otherwise it gets one rank's share at a time:
the first, the last and a middle rank's. If that leaves a difference, as with mixup, the other way
is tried too. Before a difference counts, one step is replayed twice and must give the same
gradients. The recording holds the samples, and up to three copies of the weights.
"""
