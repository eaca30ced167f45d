"""Estimates a step's time from its work and a card's published figures.

docs/planning.md gives the method and its error.
"""

import math
from typing import NamedTuple

from epochbench.plan.cards import Card
from epochbench.record import Record

# The published runs had 1,600 Gbit/s for each node of eight cards.
NETWORK_GBIT_PER_DEVICE = 200
# Assumptions. No published run tests them.
_SECONDS_PER_OPERATOR = 10e-6  # for Python to launch it
_HOST_BYTES_PER_SECOND = 12e9  # to copy what is offloaded, and to update it there

# These stand in for a device with no published figures. They only put cases in order.
ANY_GPU = Card("a GPU", "", 0, 20, 100, 200, 1_000, 32)
ANY_CPU = Card("a CPU", "", 0, 0.1, None, 0.1, 20, 1)


class Transfer(Record):
    """What a device sends to one group of ranks in a step."""

    sent_bytes: float
    ranks: int  # in the group
    ranks_on_node: int  # of those
    overlaps: bool = True  # with computing


class Load(Record):
    """One device's work in a step."""

    half_flops: float  # of matrix products and convolutions in 16 bits
    full_flops: float  # of those in fp32 or tf32
    attention_flops: float
    operand_bytes: float  # of all those. The elementwise work between them grows with this
    operators: float
    update_bytes: float  # that the optimizer reads and writes
    offloaded_bytes: float = 0  # copied to or from the host, or updated there
    transfers: tuple[Transfer, ...] = ()
    busy_share: float = 1  # below 1 in a pipeline, whose stages wait for each other


class Efficiency(NamedTuple):
    """The share of each published figure that training reaches."""

    products: float
    attention: float
    memory: float
    links: float
    slowdown_per_doubling: float  # of the ranks, as a step waits for the slowest


# Fitted to llm-foundry's published runs of MPT. `make perf ARGS=plan` fits them again.
FITTED = Efficiency(
    products=0.911, attention=0.329, memory=0.251, links=0.776, slowdown_per_doubling=0.02
)
# The factors on an estimated rate between which 80% of runs should lie.
INTERVAL = 0.75, 1.2
OWN_SHARE = 0.86  # of the estimate, in fms-acceleration's runs of Mistral-7B under transformers
WIDE_INTERVAL = 0.5, 1.4  # a judgement, for what no published run covers


def step_seconds(load: Load, card: Card, number_format: str, fit: Efficiency = FITTED) -> float:
    full_tflops = (card.tf32_tflops if number_format == "tf32" else None) or card.fp32_tflops
    attention_tflops = full_tflops if number_format in ("fp32", "tf32") else card.half_tflops
    memory_rate = card.memory_gb_per_second * 1e9 * fit.memory
    device_seconds = (
        (load.half_flops / card.half_tflops + load.full_flops / full_tflops) / 1e12 / fit.products
        + load.attention_flops / attention_tflops / 1e12 / fit.attention
        + load.operand_bytes / memory_rate
    )
    passes = _overlapped(device_seconds, load.operators * _SECONDS_PER_OPERATOR) / load.busy_share
    update = load.update_bytes / memory_rate + load.offloaded_bytes / _HOST_BYTES_PER_SECOND

    hidden = exposed = 0.0
    for transfer in load.transfers:
        seconds = transfer.sent_bytes / (_bytes_per_second(transfer, card) * fit.links)
        if transfer.overlaps:
            hidden += seconds
        else:
            exposed += seconds
    doublings = sum(math.log2(transfer.ranks) for transfer in load.transfers)
    waiting = 1 + fit.slowdown_per_doubling * doublings
    return (_overlapped(passes, hidden) + exposed + update) * waiting


def _overlapped(first_seconds: float, second_seconds: float) -> float:
    """sqrt(first² + second²): the longer hides most of the shorter."""
    return math.hypot(first_seconds, second_seconds)


def _bytes_per_second(transfer: Transfer, card: Card) -> float:
    link_rate = card.link_gb_per_second * 1e9
    if transfer.ranks == transfer.ranks_on_node:
        return link_rate
    # NCCL runs a ring through the network card of each of the group's devices on a node.
    return min(link_rate, transfer.ranks_on_node * NETWORK_GBIT_PER_DEVICE * 1e9 / 8)
