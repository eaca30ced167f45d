"""An IterableDataset gives each rank and loader worker a part of its own."""

import textwrap

import pytest
from support.marks import slow
from support.rig import losses
from support.user_files import write_model
from support.user_workloads import ENDLESS

from epochbench import InputError
from epochbench.errors import CaseFailure

WORKER = "(w := torch.utils.data.get_worker_info()) and (w.id, w.num_workers) or (0, 1)"


def numbered(folder, numbers, fields=""):
    """Its samples are `numbers`, and the timed run notes those of each pass."""
    extra = f"""
        import random
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                worker, workers = {WORKER}
                for n in {numbers}:
                    yield inputs[n], targets[n], n
        dataset = Stream
        def loss(model, batch):
            if "/rank" in os.readlink("/proc/self/fd/1") and 5 < steps <= 13:
                with open({str(folder / "seen")!r}, "a") as seen:
                    seen.write("".join(f"{{n}} " for n in batch[2].tolist()))
            return cross_entropy(model(batch[0]), batch[1])
    """
    return write_model(folder, "net", textwrap.dedent(extra), f"samples=256, {fields}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "numbers",
    [
        slow("range(256)"),
        "random.sample(range(256), 256)",
        slow("range(RANK, 256, WORLD)"),
        slow("range(worker, 256, workers)"),
        "range(RANK * workers + worker, 256, WORLD * workers)",
    ],
)
def test_an_epoch_holds_each_sample_once(rig, tmp_path, numbers, workers):
    result = rig.train(numbered(tmp_path, numbers, f"loader_workers={workers}"))
    assert result.verification.verdict == "verified"
    assert "data" in result.verification.checks
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(256))


def test_an_endless_stream_gives_every_topology_the_same_batches(rig, tmp_path):
    model = write_model(tmp_path, "net", ENDLESS + "def hook(step): torch.rand(1 + RANK)")
    alone = rig.train(model, "single", steps=6)
    model = write_model(tmp_path, "net", ENDLESS, "loader_workers=2")
    together = rig.train(model, "fsdp", steps=6, grad_accum=2)
    assert losses(together) == pytest.approx(losses(alone), rel=1e-5)
    assert (together.samples_per_epoch, together.projection) == (6 * 32, None)
    with pytest.raises(InputError, match=r"stream \(class Stream\) with no length. Give --steps"):
        rig.train(model)


@pytest.mark.parametrize(
    "numbers", ["range(100 * RANK, 256)", "random.Random(RANK).sample(range(256), 256)"]
)
def test_parts_that_overlap_are_wrong(rig, tmp_path, numbers):
    with pytest.raises(CaseFailure, match="wrong: samples repeat: the ranks read 256 from the"):
        rig.train(numbered(tmp_path, numbers))


def test_a_stream_that_repeats_itself_is_not_accused(rig, tmp_path):
    draws = "random.Random(RANK).choices(range(256), k=999)"
    assert rig.train(numbered(tmp_path, draws)).verification.verdict == "verified"


def test_a_rank_that_runs_dry_is_an_error(rig, tmp_path):
    uneven = "range(256) if WORLD == 1 else [range(156), range(156, 256)][RANK]"
    with pytest.raises(CaseFailure, match="the stream ran dry on rank 1, after 96 samples"):
        rig.train(numbered(tmp_path, f"({uneven})"))
