"""Finds the slow device: `pytest bench/test_devices.py`. A plain `pytest bench` leaves it out."""

from epochbench.plugin import record_standing


def test_device(benchmark, device_check, expected):
    device = device_check.run()
    record_standing(benchmark, device)

    assert device.slowdown_percent in expected.among_peers(device, device_check.tolerance_percent)
    assert device.step_seconds in expected.step_seconds(device)
