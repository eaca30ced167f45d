"""The ranks' side of bench/test_checkpoints.py and bench/test_storage.py."""
