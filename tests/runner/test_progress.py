"""What a log shows of a long case."""

import os

from epochbench.runner import progress


def test_lines_in_a_log_stand_apart_from_pytests_dots(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_LOG_SECONDS", 0)
    monkeypatch.setattr(progress, "_LONGEST_LOG_GAP_SECONDS", 0)
    with (tmp_path / "log").open("wb") as log:
        display = progress.Display(log.fileno())
        for case in "ab":
            os.write(log.fileno(), b".")
            with display.activity(f"{case}: starting"):
                display.show(f"{case}: step 1/2")
        os.write(log.fileno(), b".")
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines == [".", "a: starting", "a: step 1/2", ".", "b: starting", "b: step 1/2", "."]
