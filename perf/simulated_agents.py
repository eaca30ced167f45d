"""Stand-ins for the agents of a large cluster: they speak the protocol, and start no process."""

import pkgutil
import selectors
import socket
from collections.abc import Iterator, Sequence

from epochbench import tasks
from epochbench.launch import messages
from epochbench.launch.channel import Channel
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.plan.hardware import Gpu, NodeInfo
from epochbench.record import Record
from epochbench.results import segments
from epochbench.results.findings import Findings
from epochbench.results.result import RankEpoch, RankReport
from epochbench.results.verification import Verification

REPORTS_A_JOB = 20  # ten seconds' worth


def serve(connections: Sequence[socket.socket]) -> None:
    selector = selectors.DefaultSelector()
    channels = [Channel(connection, messages.Order) for connection in connections]
    for agent, channel in enumerate(channels):
        selector.register(channel, selectors.EVENT_READ, agent)
    while True:
        for key, _ in selector.select():
            for order in channels[key.data].receive():
                for notice in _answers(order, key.data):
                    channels[key.data].send(notice)


def _answers(order: messages.Order, agent: int) -> Iterator[messages.Notice]:
    if isinstance(order, messages.Listen):
        yield messages.Listening(address="127.0.0.1", port=1)
    elif isinstance(order, messages.Start):
        for step in range(REPORTS_A_JOB):
            now = Progress(ticks=step, stage=Stage.TRAINING, epoch=1, step=step, steps=99, loss=1)
            yield messages.Advanced(jobs={order.job: now}, working=True)
        value = _value(pkgutil.resolve_name(order.task_type).model_validate_json(order.task), agent)
        yield messages.Ended(job=order.job, value=value.model_dump_json())
    else:
        yield messages.Ready()


def _value(task: messages.Task, agent: int) -> Record:
    if isinstance(task, tasks.InspectNode):
        card = Gpu(index=0, uuid=str(agent), name="simulated", memory_bytes=1, precisions=("fp32",))
        return NodeInfo(
            host=f"node{agent}",
            kernel_id=str(agent),
            cpu="simulated",
            cpu_precisions=("fp32",),
            core_ids=tuple(range(64)),
            core_limit=None,
            memory_bytes=1,
            gpus=(card,),
            gpu_problem=None,
            software={},
        )
    if isinstance(task, tasks.PrepareData):
        return tasks.Data(id="simulated", samples=10**6, file=None)
    if isinstance(task, tasks.CheckEquivalence):
        return Verification(verdict="verified")
    epoch = RankEpoch(
        seconds=1,
        sum_of_steps_seconds=1,
        median_step_seconds=0.01,
        data_wait_seconds=0,
        mean_loss=1,
        segments=segments.of_steps([0.01] * 100),
    )
    return RankReport(
        startup_seconds=1,
        starting_loss=2,
        epochs=(epoch,) * 3,
        readings={"peak_memory_bytes": 1},
        cpu_seconds=1,
        sensors=(),
        findings=Findings(),
    )
