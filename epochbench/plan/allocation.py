"""The devices that a run has, and which rank goes on which."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from epochbench import text
from epochbench.errors import InputError
from epochbench.plan.case import Device
from epochbench.plan.hardware import Gpu, NodeInfo
from epochbench.plan.precision import Precision
from epochbench.plan.topology import Topology

DEFAULT_CPU_RANKS_PER_NODE = 2
MOST_CPU_RANKS_PER_CORE = 4


class NoRoom(Exception):
    """The allocation cannot hold a topology."""


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    agent: int
    node: NodeInfo
    local_rank: int
    gpus: tuple[Gpu, ...] = ()

    @property
    def precisions(self) -> Collection[Precision]:
        return self.gpus[0].precisions if self.gpus else self.node.cpu_precisions


class Allocation:
    def __init__(self, infos: Mapping[int, NodeInfo], tasks_per_node: int = 1) -> None:
        self.agents = infos
        self.tasks_per_node = tasks_per_node
        self.nodes: dict[str, dict[int, NodeInfo]] = {}
        for agent, info in infos.items():
            self.nodes.setdefault(info.host, {})[agent] = info

    def without(self, agents: Collection[int]) -> "Allocation":
        kept = {agent: info for agent, info in self.agents.items() if agent not in agents}
        return Allocation(kept, self.tasks_per_node)

    def devices(self, asked: Sequence[Device] | None) -> Sequence[Device]:
        """The kinds of device to run on. GPUs that should work and do not are an error."""
        if asked is not None and "cuda" not in asked:
            return asked
        for info in self.agents.values():
            if info.gpu_problem:
                raise InputError(
                    f"on {info.host}, {info.gpu_problem} To use the CPU, pass --device cpu."
                )
        if any(info.gpus for info in self.agents.values()):
            return asked or ["cuda"]
        if asked:
            raise InputError(
                f"--device cuda: torch finds no GPU on {', '.join(self.nodes)}. Use --device cpu "
                "or, under Slurm, ask for GPUs with --gres=gpu:N."
            )
        return ["cpu"]

    def whole(self, device: Device) -> Topology:
        """The largest topology that is run by default."""
        if device == "cpu":
            per_node = max(DEFAULT_CPU_RANKS_PER_NODE, self.tasks_per_node)
            return Topology(nodes=len(self.nodes), per_node=per_node)
        counts = [n for host in self.nodes if (n := len(self.gpus(host)))]
        return Topology(nodes=len(counts), per_node=min(counts))

    def place(
        self, device: Device, topology: Topology, *, one_process: bool = False
    ) -> list[Placement]:
        """One placement for each rank, in rank order."""
        placements_of = self._gpu_placements if device == "cuda" else self._cpu_placements
        offers = [placements_of(host) for host in self.nodes]
        fitting = [offer for offer in offers if len(offer) >= topology.per_node]
        if len(fitting) < topology.nodes:
            raise NoRoom(self._shortfall(device, topology, list(map(len, offers))))
        if one_process:
            return [self._placement_with_all(device, topology.per_node)]
        return [p for offer in fitting[: topology.nodes] for p in offer[: topology.per_node]]

    def all_of(self, host: str, device: Device) -> list[Placement]:
        if device == "cuda":
            return self._gpu_placements(host)
        return self._cpu_placements(host)[: self.whole(device).per_node]

    def cores_per_rank(self, placements: Sequence[Placement]) -> int:
        """The most threads that each of these ranks can have without sharing a core."""
        by_agent = Counter(placement.agent for placement in placements)
        by_host = Counter(placement.node.host for placement in placements)
        by_kernel: defaultdict[str, list[NodeInfo]] = defaultdict(list)
        for placement in placements:
            by_kernel[placement.node.kernel_id].append(placement.node)
        return min(
            *(len(self.agents[agent].core_ids) // ranks for agent, ranks in by_agent.items()),
            *(self.cores(host) // ranks for host, ranks in by_host.items()),
            *(_distinct_cores(ranks) // len(ranks) for ranks in by_kernel.values()),
        )

    def core_shares(self, placements: Sequence[Placement]) -> list[tuple[int, ...]]:
        """The cores of each rank, such that no two have one in common. Empty, if that cannot be."""
        pools: defaultdict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
        for rank, placement in enumerate(placements):
            pools[placement.node.kernel_id, placement.node.core_ids].append(rank)
        shares: list[tuple[int, ...]] = [()] * len(placements)
        for (_, cores), ranks in pools.items():
            each = len(cores) // len(ranks)
            for index, rank in enumerate(ranks):
                shares[rank] = cores[index * each : (index + 1) * each]
        taken = [(placements[r].node.kernel_id, c) for r, own in enumerate(shares) for c in own]
        return shares if all(shares) and len(set(taken)) == len(taken) else [()] * len(placements)

    def cores(self, host: str) -> int:
        infos = self.nodes[host].values()
        return min([_distinct_cores(infos), *(s.core_limit for s in infos if s.core_limit)])

    def gpus(self, host: str) -> list[Gpu]:
        return [gpu for placement in self._gpu_placements(host) for gpu in placement.gpus]

    def describe(self) -> list[dict[str, object]]:
        """Each node, as a saved run has it."""
        nodes = []
        for host, agents in self.nodes.items():
            info, stored = next(iter(agents.values())), {"name", "uuid", "memory_bytes"}
            cards = [gpu.model_dump(include=stored) for gpu in self.gpus(host)]
            known = info.model_dump(include={"host", "cpu", "memory_bytes", "software"})
            nodes.append(known | {"cores": self.cores(host), "gpus": cards})
        return nodes

    def _cpu_placements(self, host: str) -> list[Placement]:
        agents = list(self.nodes[host].items())
        room = max(self.tasks_per_node, MOST_CPU_RANKS_PER_CORE * self.cores(host))
        return [Placement(*agents[rank % len(agents)], local_rank=rank) for rank in range(room)]

    def _gpu_placements(self, host: str) -> list[Placement]:
        """Each card once, by UUID, under the least busy of the agents that see it."""
        viewers: defaultdict[str, list[tuple[int, Gpu]]] = defaultdict(list)
        for agent, info in self.nodes[host].items():
            for gpu in info.gpus:
                viewers[gpu.uuid].append((agent, gpu))
        load: Counter[int] = Counter()
        placements: list[Placement] = []
        for views in viewers.values():
            agent, gpu = min(views, key=lambda view: load[view[0]])
            load[agent] += 1
            placements.append(Placement(agent, self.agents[agent], len(placements), (gpu,)))
        return placements

    def _placement_with_all(self, device: Device, devices: int) -> Placement:
        for agent, info in self.agents.items():
            if device == "cpu":
                return Placement(agent, info, 0)
            if len(info.gpus) >= devices:
                return Placement(agent, info, 0, info.gpus[:devices])
        raise NoRoom(
            f"it runs as one process, and no task sees {devices} GPUs. Under Slurm, ask for them "
            f"with --gres=gpu:{devices} in place of --gpus-per-task or --gpu-bind"
        )

    def _shortfall(self, device: Device, topology: Topology, room: list[int]) -> str:
        if topology.nodes > len(room):
            return (
                f"it needs {topology.nodes} nodes and this run has {len(room)}. "
                f"Ask Slurm for them with -N {topology.nodes}, or start pytest on each with "
                "mpirun or torchrun"
            )
        offers = ", ".join(f"{host} has {n}" for host, n in zip(self.nodes, room, strict=True))
        if device == "cuda":
            return f"it needs {topology.per_node} GPUs a node, and {offers}"
        return (
            f"it needs room for {topology.per_node} CPU ranks a node, and {offers} "
            f"(the limit is {MOST_CPU_RANKS_PER_CORE} ranks a core)"
        )


def hardware_name(placements: Sequence[Placement], threads: int) -> str:
    """Names the hardware of a case. On a CPU, other threads are other hardware."""
    if gpus := {gpu.name for placement in placements for gpu in placement.gpus}:
        return " + ".join(sorted(gpus))
    cpus = " + ".join(sorted({placement.node.cpu for placement in placements}))
    return f"{cpus}, {text.count(threads, 'thread')}"


def memory_per_device(placements: Sequence[Placement]) -> int:
    """The least that any of these has. CPU ranks share their machine's."""
    ranks = Counter(placement.node.kernel_id for placement in placements)
    cards = [gpu.memory_bytes for placement in placements for gpu in placement.gpus]
    return min(cards or [s.node.memory_bytes // ranks[s.node.kernel_id] for s in placements])


def _distinct_cores(infos: Iterable[NodeInfo]) -> int:
    return len({core for info in infos for core in info.core_ids})
