"""bench/test_storage.py on one machine. test_checkpoints_on_slurm.py has several nodes."""

from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import cli

from epochbench.files import MIB
from epochbench.worker.checkpoints import storage

COMMAND = "pytest", "bench/test_storage.py", "--storage-size=4MiB"
SIZE = 5 * MIB  # more than a block


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "file"
    storage.write(path, storage.Content(0, SIZE), Mock())
    return path


def problem(path, number=0):
    return storage.check(path, storage.Content(number, SIZE), Mock())


def test_only_the_file_that_was_written_passes(written):
    assert (written.stat().st_size, problem(written)) == (SIZE, None)
    assert "other bytes came back" in problem(written, number=1)


@given(offset=st.integers(0, SIZE - 1))
def test_any_changed_byte_is_found(written, offset):
    with written.open("r+b", buffering=0) as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 1]))
        found = problem(written)
        file.seek(offset)
        file.write(byte)
    assert found.endswith(f"from offset {offset - offset % 8:,}")


def test_a_short_file_and_a_misplaced_block_are_found(written, tmp_path):
    content, damaged = written.read_bytes(), tmp_path / "damaged"
    damaged.write_bytes(content[:-1])
    assert "shorter" in problem(damaged)
    damaged.write_bytes(content[: 4 * MIB] + content[:MIB])
    assert problem(damaged).endswith(f"offset {4 * MIB:,}")


@pytest.mark.slow
def test_storage_is_measured_pinned_and_held_to_its_pin(project):
    (disk := project.path / "disk").mkdir()
    command = *COMMAND, "--checkpoint-dir=disk"
    assert project.run(*command, "--benchmark-save=good").returncode == 0
    assert not list(disk.iterdir())
    saved = project.saved("good")
    found = saved["storage-cpu"]
    assert found["write_gb_per_second"] == pytest.approx(4 * MIB / found["rounds"][0] / 1e9)

    pins = project.path / "bench/expectations.toml"
    cli("pin", saved.path, "--expectations", pins, "--margin=0")
    pins.write_text(
        pins.read_text().replace("min_read_gb_per_second = ", "min_read_gb_per_second = 1e6 # ")
    )
    pins.write_text(
        pins.read_text().replace("min_write_gb_per_second = ", "min_write_gb_per_second = 1e-9 # ")
    )
    run = project.run(*command, "--require-expectations")
    assert run.returncode == pytest.ExitCode.TESTS_FAILED
    assert "the read bandwidth of" in run.stdout


@pytest.mark.slow
def test_too_little_room_is_refused_before_anything_is_written(project, small_disk):
    run = project.run(*COMMAND, f"--checkpoint-dir={small_disk}")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"the test writes 4,096 KiB, and {small_disk} has 1,024 KiB free" in run.stdout
    assert not list(small_disk.iterdir())
