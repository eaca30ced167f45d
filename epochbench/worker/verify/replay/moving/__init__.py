"""What a workload edits as it trains must move as in one process, if it feeds the loss.

1. The ranks note each variable as each pass reads it.
2. If any moved, a step is taken with other values of those. If the batch, the schedule, the loss
   and the gradient stay as they are, nothing feeds the loss, as with batch norm's statistics.
3. Otherwise the reference lets its own state move, on the global batches and from the engine's
   weights.
4. A variable differs if the ranks disagree, if it follows rank 0's samples alone, or if it is off
   by five times what other dropout masks and rounding move it.
5. The same step is taken with one process's values and with the ranks'. If the outcomes differ, the
   case is wrong. Counters are also tried at the values that they will reach within the run, so that
   a threshold is found.

If the timed run changes a variable that the check did not see move, as with a codebook that is
updated every 100 steps, the check runs again and trains until it does. It keeps the steps since the
ranks last agreed, up to 128. A growing history that differs is tried at the timed run's end.

The case is not verified if a variable may follow more steps than that, if a rank's own count acts
only later in a model that may make up for it, or if the engine replaces a weight whose attribute
feeds the loss.
"""
