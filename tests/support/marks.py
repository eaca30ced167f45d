"""Leaves some of a test's parameters to `make test-slow`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
