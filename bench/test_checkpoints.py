"""Times a checkpoint, and proves that the run resumes from it: `pytest bench/test_checkpoints.py`.

A plain `pytest bench` leaves it out.
"""

from epochbench.plugin import record_checkpoint


def test_checkpoint(benchmark, checkpoint_check):
    checkpoint = checkpoint_check.run()  # fails if the resume lost anything, and names it
    record_checkpoint(benchmark, checkpoint)
