"""Finds the node with slow storage: `pytest bench/test_storage.py`.

A plain `pytest bench` leaves it out.
"""

from epochbench.plugin import record_standing


def test_storage(benchmark, storage_check, expected):
    storage = storage_check.run()  # fails if other bytes come back than were written
    record_standing(benchmark, storage)

    assert storage.slowdown_percent in expected.among_peers(
        storage, storage_check.tolerance_percent
    )
    assert storage.write_gb_per_second in expected.write_bandwidth(storage)
    assert storage.read_gb_per_second in expected.read_bandwidth(storage)
