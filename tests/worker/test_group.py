"""What ranks send each other is read as data.

The rig's ranks cannot unpickle (support/unpickling.py), so every test of a strategy, a check or
the health of a node holds them to that. Here is the proof that the ban works.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError
from support.user_files import write_model, write_strategy

from epochbench.worker.group import Group

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64, torch.complex64]

# The loss communicates, so rank 0 must join the ranks' batches. They hold noise that only each
# rank knows, so reading the samples anew would not do.
COMMUNICATES = """
import dataclasses, numpy, torch.distributed as dist, transformers

@dataclasses.dataclass
class Batch:
    encoded: transformers.BatchEncoding
    sparse: torch.Tensor
    language: str
    scale: numpy.ndarray

def collate(samples):
    x, y = torch.utils.data.default_collate(samples)
    encoded = transformers.BatchEncoding({"x": x + torch.randn_like(x), "y": y})
    return Batch(encoded, x.relu().to_sparse(), "en", numpy.ones(1))

def loss(model, batch):
    x = batch.encoded["x"] + batch.sparse.to_dense() * float(batch.scale[0])
    dist.all_reduce(total := x.mean(0))
    return cross_entropy(model(x - total / WORLD), batch.encoded["y"])
"""


@pytest.fixture(scope="module")
def on_two_ranks():
    """Calls a function with each rank's group, in a thread of its own."""
    store = dist.HashStore()

    def join(rank):
        return Group(store, SimpleNamespace(rank=rank, ranks=2))

    with ThreadPoolExecutor(2) as threads:
        with patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
            groups = list(threads.map(join, range(2)))
        yield lambda call: list(threads.map(call, groups))


@given(sent=st.tuples(*[st.lists(st.tuples(st.text(), st.floats()))] * 2))
def test_values_arrive_as_they_were_sent(on_two_ranks, sent):
    received = on_two_ranks(lambda group: group.gather(sent[group.rank], list[tuple[str, float]]))
    assert repr(received) == repr([list(sent)] * 2)


@given(shape=st.lists(st.integers(0, 3), max_size=3), dtype=st.sampled_from(DTYPES))
def test_tensors_arrive_as_they_were_sent(on_two_ranks, shape, dtype):
    values = torch.randint(3, (*shape, 2), generator=torch.Generator().manual_seed(0))
    sent = values.to(dtype).unbind(-1)  # these are not contiguous
    received = on_two_ranks(lambda group: group.gather_tensors(sent[group.rank]))
    torch.testing.assert_close(received, [sent, sent], rtol=0, atol=0)


def test_rank_zeros_value_reaches_all(on_two_ranks):
    sent = {"norm": (1.5, 2.0)}, {"a longer name": ()}
    kind = dict[str, tuple[float, ...]]
    assert on_two_ranks(lambda group: group.from_rank_zero(sent[group.rank], kind)) == [sent[0]] * 2


def test_a_message_may_name_any_path(on_two_ranks):
    messages = None, "caf\udce9.py"
    assert on_two_ranks(lambda group: group.first(messages[group.rank])) == [r"caf\udce9.py"] * 2


@pytest.mark.parametrize("message", [pickle.dumps(["a"]), b"[1]"])
def test_a_message_of_another_type_is_refused(on_two_ranks, message):
    with (
        patch.object(TypeAdapter, "dump_json", return_value=message),
        pytest.raises(ValidationError),
    ):
        on_two_ranks(lambda group: group.gather(["a"], list[str]))


@pytest.mark.parametrize(
    "call",
    [
        "torch.distributed.all_gather_object([None] * 2, 1)",
        "self.fabric.broadcast(1)",
        "eval('loads(b\"N.\")', {'__name__': 'epochbench.x', 'loads': __import__('pickle').loads})",
    ],
    ids=["torch", "Fabric", "pickle"],
)
def test_a_rank_that_unpickles_fails(rig, tmp_path, call):
    strategy = write_strategy(tmp_path, "unpickles", f"def step(self): {call}")
    assert (
        "unpickled something" in rig.runner(write_model(tmp_path, "net"), strategy).verify().reason
    )


def test_batches_of_any_structure_are_joined(rig, tmp_path):
    found = rig.runner(write_model(tmp_path, "net", COMMUNICATES, "collate=collate")).verify()
    assert found.verdict == "verified", found
    assert {"whole batch", "data"} <= set(found.checks)
