"""Checks that a case does the baseline's work.

Three layers cover each other's blind spots:

- `replay/` makes five steps again as one process, at points spread over the schedule. The ranks
  average over a group that the model cannot see, so the cost does not grow with their number.
  `replay/moving/` follows the state that feeds the loss, and `replay/samples.py` the data.
- `checks/gradient_audit.py`, in the folder above, needs no reference. It runs in the timed run too.
- `counters.py` covers every step.

`tolerance.py` has the tolerances. The start must agree within 2e-5 of a norm, or 0.008 under
bf16-native. Replicas must agree within 1e-5, or in 16 bits to a weight's last bit. An update may
also be off by the last bit of its weights, or under bf16-true by four times that.
"""
