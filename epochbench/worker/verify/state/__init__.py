"""All that a workload can carry from one step to the next, beside its weights and optimizer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from torch import nn

from epochbench.worker.verify.state import scopes, values
from epochbench.worker.verify.state.scopes import Scope
from epochbench.worker.verify.state.values import GeneratorCopy, NoValue
from epochbench.workload import Workload

Variables = dict[str, Any]  # copies, by name

_IMMUTABLE = frozenset([bool, int, float, str, type(None)])


class State:
    """A variable has the same name in every process that builds the workload."""

    def __init__(self, network: nn.Module | None, others: Mapping[str, object]) -> None:
        self._scopes = scopes.find(network, others)
        self._places: dict[str, tuple[Scope, Any]] = {}
        self._copies: dict[str, tuple[int, Any]] = {}  # the latest, with its digest

    @classmethod
    def of(cls, workload: Workload, dataset: object, network: nn.Module | None = None) -> Self:
        """Without a network, it is the state of the data."""
        others = {"dataset": dataset, "collate": workload.collate}
        if network is not None:
            functions = "loss", "after_step", "schedule", "tokens"
            others |= {name: getattr(workload, name) for name in functions}
        return cls(network, others)

    @property
    def names(self) -> set[str]:
        """Of all variables that it has had."""
        self._read()
        return set(self._places)

    @property
    def buffers(self) -> set[str]:
        self._read()
        return {name for name, (scope, _) in self._places.items() if scope.holds_buffers}

    @property
    def outside_weights(self) -> set[str]:
        """Parameters that the loss uses, and that are no part of the network."""
        self._read()
        return {name for name, (scope, _) in self._places.items() if scope.holds_weights}

    @property
    def weight_attributes(self) -> set[str]:
        self._read()
        return {name for name, (scope, _) in self._places.items() if scope.is_on_a_weight}

    def digests(self) -> dict[str, int]:
        return {name: values.digest(value) for name, value in self._read().items()}

    def copy(self) -> Variables:
        """A variable that has not changed since the last copy is the same object as in that."""
        copies = {}
        for name, value in self._read().items():
            if type(value) in _IMMUTABLE:
                copies[name] = value
                continue
            digest = values.digest(value)
            if name not in self._copies or self._copies[name][0] != digest:
                self._copies[name] = digest, values.copied(value)
            copies[name] = self._copies[name][1]
        return copies

    def restore(self, copies: Mapping[str, Any]) -> None:
        """Names that this process has never had, such as an engine's own, are left out."""
        if not copies.keys() <= self._places.keys():
            self._read()
        for name, kept in copies.items():
            if name not in self._places or kept is NoValue.NOT_PLAIN:
                continue
            scope, key = self._places[name]
            if kept is NoValue.ABSENT:
                scope.remove(key)
            elif not values.put_in_place(scope.read().get(key), kept):
                scope.write(key, values.revived(kept))

    def reset(self, copies: Variables) -> None:
        """To a whole copy. Variables that were made since are removed."""
        now = self.copy()
        self.restore(only(copies, changed(now, copies)))

    def generator_states(self) -> bytes:
        """Of those in the latest copy, in a form that is only good for comparing."""
        names = generators_in({name: kept for name, (_, kept) in self._copies.items()})
        places = (self._places[name] for name in sorted(names))
        return b"%d" % values.digest([scope.read().get(key) for scope, key in places])

    def seed_generators(self) -> None:
        generators = generators_in(self.copy())
        self.restore({name: values.seeded(kept) for name, kept in generators.items()})

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.copy()
        try:
            yield
        finally:
            self.reset(before)

    def _read(self) -> dict[str, Any]:
        variables = {}
        for scope in self._scopes:
            for key, value in list(scope.read().items()):
                if key in scope.ignored:
                    continue
                name = scope.name(key)
                if self._places.setdefault(name, (scope, key))[0] is not scope:
                    continue  # the name of another variable
                is_weight = scope.holds_weights and type(value) is nn.Parameter
                can_be_copied = type(value) in _IMMUTABLE or is_weight or values.is_plain(value)
                variables[name] = value if can_be_copied else NoValue.NOT_PLAIN
        return variables


def changed(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names of the variables that differ, or that only one of the two has."""

    def differs(name: str) -> bool:
        before, after = first.get(name, NoValue.ABSENT), second.get(name, NoValue.ABSENT)
        return before is not after and values.digest(before) != values.digest(after)

    return [name for name in {**first, **second} if differs(name)]


def only(copies: Mapping[str, Any], names: Iterable[str]) -> Variables:
    return {name: copies.get(name, NoValue.ABSENT) for name in names}


def generators_in(copies: Mapping[str, Any]) -> Variables:
    return {name: kept for name, kept in copies.items() if isinstance(kept, GeneratorCopy)}
