"""What a workload edits as it trains must move as in one process, if it feeds the loss."""
