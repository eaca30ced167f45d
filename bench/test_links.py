"""Finds the slow link: `pytest bench/test_links.py`. A plain `pytest bench` leaves it out."""

from epochbench.plugin import record_standing


def test_link(benchmark, link_check, expected):
    link = link_check.run()  # fails if wrong values arrive, or none
    record_standing(benchmark, link)

    assert link.slowdown_percent in expected.among_peers(link, link_check.tolerance_percent)
    assert link.bus_gb_per_second in expected.bandwidth(link)
