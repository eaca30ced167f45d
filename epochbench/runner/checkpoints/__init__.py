"""In the leader: the cases of bench/test_checkpoints.py."""
