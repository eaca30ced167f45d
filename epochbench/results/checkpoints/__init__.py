"""What a checkpoint cost, and whether a run went on from it as if it had never stopped."""
