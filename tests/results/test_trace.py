"""`epochbench trace`."""

import gzip
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import reference_data
from support.project import cli

from epochbench import InputError
from epochbench.results import trace

FIELDS = "span_us", "idle_us", "compute_us", "communication_us", "exposed_communication_us"


def event(category, name, start, length):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}


def write(path, events, **header):
    path.write_text(json.dumps({**header, "traceEvents": events}))
    return path


@pytest.mark.parametrize(
    ("name", "times", "overlap"),
    [
        ("sampled_rank-0", (1222847, 675191, 210320, 396199, 336983), 14.95),
        ("sampled_rank-1", (1231186, 651136, 271973, 379053, 303523), 19.93),
        ("nccl_data", (660551, 503051, 115656, 46876, 39559), 15.61),
    ],
)
def test_real_cuda_traces(project, name, times, overlap):
    """The traces are from HolisticTraceAnalysis's test data."""
    run = project.run("epochbench", "trace", "--json", reference_data(f"traces/{name}.json.gz"))
    (row,) = json.loads(run.stdout)
    assert [row[field] for field in FIELDS] == pytest.approx(times, abs=0.5)
    assert row["overlap_percent"] == pytest.approx(overlap, abs=0.005)


KINDS = {"gemm": "kernel", "ncclDevKernel_AllReduce": "kernel", "Memcpy HtoD": "gpu_memcpy"}


@given(st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(0, 50), st.integers(1, 20))))
def test_the_breakdown_agrees_with_counting_microseconds(tmp_path_factory, drawn):
    drawn = [("gemm", 20, 1), *drawn]
    events = [event(KINDS[name], name, 1_700_000_000_000_000 + at, n) for name, at, n in drawn]
    found = trace.breakdown(write(tmp_path_factory.getbasetemp() / "drawn.json", events))
    compute, talk, copy = (
        {us for name, at, n in drawn if name == kind for us in range(at, at + n)} for kind in KINDS
    )
    busy = compute | talk | copy
    span = max(busy) + 1 - min(busy)
    expected = [span, span - len(busy), len(compute), len(talk), len(talk - compute)]
    assert [getattr(found, field) for field in FIELDS] == expected


def test_a_cpu_trace_counts_nested_operators_once_and_only_within_its_steps(tmp_path):
    events = [
        event("user_annotation", "ProfilerStep#3", 100, 100),
        event("user_annotation", "data", 100, 5),
        event("cpu_op", "aten::linear", 110, 30),
        event("cpu_op", "aten::addmm", 115, 20),
        event("user_annotation", "gloo:all_reduce", 130, 90),
    ]
    found = trace.breakdown(write(tmp_path / "cpu.json", events))
    assert [getattr(found, field) for field in FIELDS] == [100, 10, 30, 70, 60]
    assert (found.data_us, found.bottleneck) == (5, "communication")


def test_a_cuda_trace_without_kernels_is_unavailable_and_a_bad_file_costs_no_other(project):
    operators = [event("cpu_op", "aten::mm", 0, 9)]
    write(project.path / "empty.json", operators, deviceProperties=[{"name": "A GPU"}])
    write(project.path / "cpu.json", operators)
    run = project.run("epochbench", "trace", "empty.json", "pytest.ini", "cpu.json")
    assert run.returncode == 1
    assert "unavailable: the run used CUDA but its trace has no kernels" in run.stdout
    assert "pytest.ini is truncated, or is not a trace" in run.stdout
    assert "100.0%" in run.stdout


NOW = 5_400_000_000_000
STEP = [event("kernel", "gemm", NOW, 900), event("kernel", "ncclDevKernel", NOW + 900, 100)]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("start", "length"), [(0, 0), (0, 5), (2**63, 5), (NOW, -4), (NOW, NOW)])
def test_an_event_with_an_impossible_time_is_dropped_and_noted(tmp_path, start, length, first):
    stray = event("kernel", "gemm", start, length)
    path = write(tmp_path / "t.json", [stray, *STEP] if first else [*STEP, stray])
    assert (trace.breakdown(path).span_us, trace.breakdown(path).compute_us) == (1000, 900)
    assert "dropped: 1 event of 3 had an impossible time" in cli("trace", path).stdout


def test_each_gpu_of_a_file_has_its_own_row(tmp_path):
    events = [event("kernel", "gemm", 100 * n, 100) | {"args": {"device": n % 2}} for n in range(8)]
    rows = json.loads(cli("trace", "--json", write(tmp_path / "t.json", events)).stdout)
    assert [(row["gpu"], row["computation_fraction"]) for row in rows] == [("0", 0.5), ("1", 0.5)]


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(float*)", True),
        ("void vllm::cross_device_reduce_1stage<half, 2>(vllm::RankData*)", True),
        ("tensorrt_llm::kernels::oneShotAllReduceKernel", True),
        ("rccl_main_kernel", True),
        ("triton_poi_fused_all_gather_into_tensor_0", False),
        ("void softmax<BlockAllReduce<float>>(float*)", False),
        ("small_gather_kernel", False),
    ],
)
def test_collectives_of_other_libraries(tmp_path, name, communicates):
    path = write(tmp_path / "t.json", [event("kernel", name, NOW, 600)])
    assert trace.breakdown(path).communication_us == 600 * communicates


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([event("mtia_ccp_events", "job", NOW, 1)], "does not know: mtia_ccp_events"),
        ([event("xpu_runtime", "launch", NOW, 1), *STEP], "does not know: xpu_runtime"),
        ([event(None, "aten::mm", NOW, 1) | {"pid": "CUDA functions"}], "old format"),
        ([event("kernel", "gemm", 0, 0)] * 20 + STEP, "20 events of 23 had an impossible time"),
    ],
)
def test_what_cannot_be_divided_is_unavailable(tmp_path, events, reason):
    with pytest.raises(trace.Unavailable, match=reason):
        trace.read(write(tmp_path / "t.json", [event("cpu_op", "aten::mm", NOW, 9), *events]))


def test_the_autograd_profilers_old_format(tmp_path):
    old = [{"name": "aten::mm", "ph": "X", "ts": 10, "dur": 90, "pid": "CPU functions"}]
    (tmp_path / "t.json").write_text(json.dumps(old))
    assert trace.breakdown(tmp_path / "t.json").compute_us == 90


WHOLE = json.dumps({"traceEvents": [event("kernel", "gemm", n, 1) for n in range(99)]}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-9], "truncated"),
        (gzip.compress(WHOLE)[:-20], "truncated"),
        (b"", "truncated"),
        (WHOLE.replace(b"gemm", b'say "hi"'), 'say "hi".*a quote in its name'),
        (b'{"benchmarks": []}', "no PyTorch operators"),
        (WHOLE.replace(b'"ts": 0', b'"ts": "soon"'), "'soon' for its ts"),
    ],
    ids=["cut", "cut gzip", "empty", "quote", "foreign", "no time"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(InputError, match=message):
        trace.breakdown(tmp_path / "bad")


def test_a_large_trace_is_streamed(project):
    line = json.dumps(event("kernel", "k" * 1000, 0, 1)) + ","
    with gzip.open(project.path / "large.gz", "wt", compresslevel=1) as file:
        file.writelines(["[", *[line] * 200_000, "{}]"])
    code = (
        "from pathlib import Path; from epochbench.results.trace import breakdown; "
        "breakdown(Path('large.gz')); print(Path('/proc/self/status').read_text())"
    )
    peak_kib = int(project.run(sys.executable, "-c", code).stdout.split("VmHWM:")[1].split()[0])
    assert peak_kib < 100_000  # half of the trace's 200 MB
