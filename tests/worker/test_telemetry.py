"""Sensors, FLOPs and MFU. NVML is a stand-in library, and RAPL a folder of files."""

import shutil
import subprocess
import sys

import psutil
import pytest
from pydantic import TypeAdapter
from support.machine import ROOT
from support.user_files import write_model
from support.written import make_result, record_of

from epochbench.results.telemetry import Measurement, Sensor, peak_tflops
from epochbench.worker.telemetry import cores, sensors

# In a process of its own, since the stand-in cannot be unloaded.
READ = """
import sys, time
from epochbench.worker.telemetry.sensors import Sensors
cards = ["b", "a", "old", "virtual", "slice", "gone", "desktop", "container-idle", "container-busy"]
watched = Sensors(cards, cpu_packages=False)
inside = 0
for _ in range(2):
    began = time.monotonic()
    with watched.window():
        time.sleep(0.5)
    inside += time.monotonic() - began
    time.sleep(0.5)
print(inside, "[" + ",".join(s.model_dump_json() for s in watched.summaries()) + "]")
"""


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("building the NVML stand-in needs gcc")
    folder, source = tmp_path_factory.mktemp("nvml"), ROOT / "tests/stand_ins/gpu/nvml.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    env = {"LD_LIBRARY_PATH": str(folder)}
    seconds, found = subprocess.check_output([sys.executable, "-c", READ], env=env).split(
        maxsplit=1
    )
    return float(seconds), {s.id: s for s in TypeAdapter(list[Sensor]).validate_json(found)}


@pytest.mark.parametrize(
    ("uuid", "watts", "busy", "method", "throttling"),
    [
        ("a", 100, 40, "counter", ()),
        ("b", 300, 90, "counter", ("power cap",)),
        ("old", 50, 10, "integrated power", ()),
    ],
)
def test_a_card_is_found_by_uuid_and_read_in_the_windows_only(
    reading, uuid, watts, busy, method, throttling
):
    seconds, cards = reading
    card = cards[uuid]
    assert 0.95 * watts <= card.energy_wh * 3600 <= 1.01 * watts * seconds
    assert card.mean_power_watts == pytest.approx(watts, rel=0.1)
    assert card.utilisation_percent == pytest.approx(busy)
    assert (card.energy_method, card.throttling) == (method, throttling)


@pytest.mark.parametrize(
    ("uuid", "reason"), [("virtual", "gives no power"), ("slice", "MIG"), ("gone", "Not Found")]
)
def test_what_cannot_be_read_is_null_with_the_reason_and_so_is_the_total(reading, uuid, reason):
    _, cards = reading
    assert cards[uuid].energy_wh is None
    record = record_of(make_result(sensors=(cards["a"], cards[uuid])))
    assert record.energy_wh is None
    assert reason in record.null_reasons["energy_wh"]


def test_a_case_sums_its_cards_energy_and_averages_their_utilisation(reading):
    _, cards = reading
    figures = record_of(make_result(sensors=(cards["a"], cards["b"])))
    assert figures.energy_wh == cards["a"].energy_wh + cards["b"].energy_wh
    assert figures.gpu_utilisation_percent == pytest.approx(65)


def test_a_cards_state_is_read(reading):
    _, cards = reading
    assert cards["b"].state == {
        "SM clock": "900 of 1400 MHz",
        "memory clock": "900 of 1400 MHz",
        "temperature": "85 C",
        "power limit": "300 W",
        "PCIe link": "gen 4 x4",
    }


@pytest.mark.parametrize("uuid", ["a", "desktop", "container-idle"])
def test_an_idle_process_on_the_card_disturbs_nothing(reading, uuid):
    assert make_result(sensors=[reading[1][uuid]]).disturbances == []


@pytest.mark.parametrize("uuid", ["b", "container-busy", "old"])
def test_a_process_that_is_or_may_be_busy_disturbs_the_case(reading, uuid):
    assert "another process used a GPU" in make_result(sensors=[reading[1][uuid]]).disturbances[0]


def test_rapl_counts_packages_only_and_survives_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "POWERCAP", tmp_path)
    for zone, name in {"0": "package-0", "0:0": "core", "1": "psys"}.items():
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        for file, text in {
            "name": name,
            "max_energy_range_uj": 10**10,
            "energy_uj": 9 * 10**9,
        }.items():
            (folder / file).write_text(f"{text}\n")
    watched = sensors.Sensors([], cpu_packages=True)
    (tmp_path / "next").write_text(str(26 * 10**8))
    with watched.window():
        (tmp_path / "next").replace(tmp_path / "intel-rapl:0/energy_uj")
    assert [sensor.energy_wh for sensor in watched.summaries()] == [pytest.approx(1)]


def test_mfu_is_over_all_devices_peak():
    known = {"flops_per_sample": Measurement(value=1e9), "peak_tflops": 10}
    figures = record_of(make_result(epoch_seconds=[[2, 2]], **known))  # 3,200 samples/s
    assert (figures.flops_per_second, figures.mfu) == pytest.approx((3.2e12, 0.16))
    assert "--peak-tflops" in record_of(make_result()).null_reasons["mfu"]


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA A100-SXM4-40GB", "bf16", 312),
        ("Tesla T4", "fp32", 8.1),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA H100 NVL", "bf16", None),
        ("NVIDIA GeForce RTX 5070", "fp32", 30.9),
        ("NVIDIA GeForce RTX 5070", "bf16", 61.7),
        ("NVIDIA GeForce RTX 5070 Ti", "fp32", None),
        ("NVIDIA GeForce RTX 5070 Laptop GPU", "fp32", None),
        ("Stand-in RTX 5070", "fp32", None),
    ],
)
def test_only_a_known_card_has_a_peak(name, precision, peak):
    assert peak_tflops(name, precision) == peak


def test_flops_match_a_count_by_hand_even_for_an_lstm(rig):
    lstm, head = 28 * 4 * 64 * (28 + 64), 64 * 32 + 32 * 10  # multiply-adds
    assert rig.runner("mnist_rnn", "single").count_flops().value == 3 * 2 * (lstm + head)


def test_a_sleeping_rank_shows_in_cpu_utilisation(rig, tmp_path):
    result = rig.train(write_model(tmp_path, "net", "def hook(step): time.sleep(0.05)"), "single")
    assert 0 < record_of(result).cpu_utilisation_percent < 25


def test_other_load_is_read_from_the_right_core_when_some_are_offline(tmp_path, monkeypatch):
    """psutil's list stands in for a machine that has cores 0 and 2 online."""
    (tmp_path / "cpu1").mkdir()
    (tmp_path / "cpu1/online").write_text("0\n")
    monkeypatch.setattr(cores, "CPU_FOLDER", tmp_path)
    zero = psutil.cpu_times()._make(0 for _ in psutil.cpu_times())
    readings = iter([[zero, zero], [zero._replace(user=1e6), zero._replace(idle=1e6)]])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: next(readings))
    load = cores.OtherLoad([2], needed=1)
    with load.window():
        pass
    assert load.share() == 0
