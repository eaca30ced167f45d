"""Written hardware, cases, results and saved runs, for what needs no training."""

from pathlib import Path

from epochbench.plan.allocation import Allocation
from epochbench.plan.case import Case, Recipe
from epochbench.plan.hardware import Gpu, NodeInfo
from epochbench.plan.source import find_model, find_strategy
from epochbench.plan.topology import Topology
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline, RankEpoch, Result, Run
from epochbench.results.storage import writer as storage
from epochbench.results.verification import Verification

STEADY = [[0.99], [1.0], [1.01]]


T4, A100 = ("fp32", "fp16"), ("fp32", "fp16", "tf32", "bf16")


def node(host="a", cores=range(8), gpus=(), precisions=A100, **more):
    cards = [
        Gpu(index=i, uuid=f"{host}{uuid}", name="Card", memory_bytes=1, precisions=precisions)
        for i, uuid in enumerate(gpus)
    ]
    plain = {"kernel_id": host, "core_limit": None, "gpu_problem": None} | more
    return NodeInfo(
        host=host,
        cpu="Chip",
        cpu_precisions=("fp32",),
        core_ids=tuple(cores),
        memory_bytes=1,
        gpus=tuple(cards),
        software={},
        **plain,
    )


def allocation(*agents, tasks=1):
    return Allocation(dict(enumerate(agents)), tasks)


def make_case(model="mnist_rnn", strategy="ddp", topology="1x2", recipe=None, **settings):
    recipe = recipe or Recipe(
        batch_size=64,
        epochs=3,
        loader_workers=0,
        clip_norm=None,
        loss_rel_tolerance=0.25,
        loss_abs_tolerance=0.1,
        takes_context=True,
        file_digest="0",
    )
    defaults = {
        "device": "cpu",
        "epochs": recipe.epochs,
        "preset": "quick",
        "batch": recipe.batch_size,
        "batch_mode": "global",
        "threads": 1,
    }
    return Case(
        model=find_model(model),
        strategy=find_strategy(strategy),
        topology=Topology.parse("1x1" if strategy == "single" else topology),
        recipe=recipe,
        **defaults | settings,
    )


def make_result(case=None, epoch_seconds=((1.0,),), sensors=(), **more):
    """A written result, with one row of `epoch_seconds` for each repeat."""

    def run(times):
        fixed = {"median_step_seconds": 0.01, "data_wait_seconds": 0, "mean_loss": 0.5}
        return Run(
            startup_seconds=1,
            starting_loss=2,
            epochs=[RankEpoch(seconds=t, sum_of_steps_seconds=t, **fixed) for t in times],
            rank_peak_memory_bytes=[2**30],
            cpu_seconds=1,
            sensors=sensors,
        )

    known = {
        "data_id": "written",
        "dataset_size": 6400,
        "hosts": ["a"],
        "hardware": "Chip, 1 thread",
        "oversubscribed": False,
        "verification": Verification(verdict="verified"),
        "check_seconds": 0,
    }
    return Result(case=case or make_case(), runs=map(run, epoch_seconds), **known | more)


def record_of(result):
    return CaseRecord.of(result, NoBaseline(reason="there is none"))


def timed(strategy, topology, seconds, repeats=STEADY, case=(), **more):
    times = [[seconds * factor for factor in run] for run in repeats]
    return make_result(make_case(strategy=strategy, topology=topology, **dict(case)), times, **more)


def save(name, *results, unmeasured=(), around=(), libraries=(), **changes):
    """A saved run of written results, the first of which is the baseline."""
    benchmarks = [
        {
            "group": result.work,
            "param": result.case.id,
            "stats": {"data": [epoch.seconds for epoch in result.epochs]},
            "extra_info": CaseRecord.of(result, results[0]).stored() | changes,
        }
        for result in results
    ]
    section = {"schema": 1, "unmeasured": [{"id": r.id, **r.stored()} for r in unmeasured]}
    section["libraries"] = dict(libraries)
    document = {"machine_info": {}, "benchmarks": benchmarks, "epochbench": section, **dict(around)}
    folder = Path(".benchmarks/any")
    return storage.save_as_next(folder, name, storage.strict_json(document))


def with_losses(result, *, final, closing):
    epochs = [result.epochs[0].model_copy(update={"mean_loss": final})]
    run = result.runs[0].model_copy(update={"epochs": epochs, "closing_loss": closing})
    return result.model_copy(update={"runs": [run]})
