"""Checks that what a release stored opens whole."""

import json

import pytest

from support.project import cli


def leaves(value, path=()):
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, part in parts for leaf in leaves(part, (*path, key))}
    return {(path, value)}


def assert_report_loses_nothing(saved_run):
    benchmarks = json.loads(saved_run.read_text())["benchmarks"]
    rows = json.loads(cli("report", saved_run, "--format=json").stdout)
    for row, benchmark in zip(rows, benchmarks, strict=True):
        lost = {path[0] for path, _ in leaves(benchmark["extra_info"]) - leaves(row)}
        assert lost <= {"speedup", "speedup_interval", "efficiency"}, lost  # the report's own
        assert row["speedup"] == pytest.approx(benchmark["extra_info"]["speedup"])
        assert row["epoch_seconds"] == pytest.approx(benchmark["stats"]["mean"])
