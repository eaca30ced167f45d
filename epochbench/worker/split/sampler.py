"""Notes which of the user's lines is running, from a thread that wakes up to 100 times a second.

A sample takes about 0.1 ms from the step. So after two seconds the interval grows with the time
sampled. A long run then pays little, and is still as accurate as 400 evenly spaced samples.

A profiler that hooks every call would slow the timed steps, and one in another process needs
ptrace, which clusters often deny.
"""

import gc
import inspect
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from epochbench.worker.split import stacks
from epochbench.worker.split.stacks import Callee, Line, Place
from epochbench.worker.split.timeline import Phase, Timeline

_SHORTEST_INTERVAL_SECONDS = 0.01
_INTERVAL_SHARE = 1 / 200  # of the time sampled so far
_SHORT_SWITCH_SECONDS = 0.0002
_SUSPECT_SHARE = 0.03  # of the sampled time
_OLDEST_GENERATION = 2


class Sample(NamedTuple):
    mark: int  # the index of the timeline's latest
    host_time: float
    seconds: float  # since the sample before
    stalled_seconds: float  # more, in which the whole process was held up
    place: Place


class Collection(NamedTuple):
    """One run of Python's garbage collector over all objects."""

    mark: int
    seconds: float
    line: Line | None


class Sampler:
    def __init__(self, timeline: Timeline) -> None:
        self.samples: list[Sample] = []
        self.collections: list[Collection] = []
        self._timeline = timeline
        self._sampled_seconds = 0.0
        self._collecting_seconds = 0.0
        self._collection_began: float | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        switch_seconds = sys.getswitchinterval()
        stop = threading.Lock()  # releasing it stops the thread. An Event costs more to wait on
        stop.acquire()
        thread = threading.Thread(target=self._run, args=(threading.get_ident(), stop), daemon=True)
        thread.start()
        gc.callbacks.append(self._note_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note_collection)
            stop.release()
            thread.join()
            sys.setswitchinterval(switch_seconds)

    def has_suspect(self) -> bool:
        """Whether a line outside the passes took notable time, and can be watched as it runs."""
        seconds: Counter[Line] = Counter()
        for sample in self.samples:
            line, callee, _ = sample.place
            if callee is Callee.COMPILED:
                return False  # it would be compiled again
            phase = self._timeline.mark(sample.mark).phase
            if line and callee is not Callee.MODULE and phase in (Phase.FORWARD, Phase.BETWEEN):
                seconds[line] += sample.seconds  # type: ignore[assignment]
        total = sum(sample.seconds for sample in self.samples)
        return max(seconds.values(), default=0) > _SUSPECT_SHARE * total

    def _run(self, training_thread: int, stop: "threading.Lock") -> None:
        if os.sched_getscheduler(0) == os.SCHED_BATCH:  # under which this thread would wake late
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        jitter = random.Random(0)  # or samples could keep pace with the steps
        then, cpu_then = self._time_outside_collections(), time.process_time()
        while not self._timeline.is_full:
            interval = max(_SHORTEST_INTERVAL_SECONDS, _INTERVAL_SHARE * self._sampled_seconds)
            if stop.acquire(timeout=interval * (0.5 + jitter.random())):
                return
            self._sampled_seconds += interval
            now, cpu_now = self._time_outside_collections(), time.process_time()
            # A sleeping line lets this thread wake on time, and a busy one uses the CPU.
            running = min(now - then, cpu_now - cpu_then + 2 * interval)
            if self._timeline.is_open and self._timeline.marks and self._collection_began is None:
                place = stacks.place_of(sys._current_frames()[training_thread])
                self._add(place, running, now - then - running, interval)
            if min(now - then, cpu_now - cpu_then) > 3 * interval:
                # Code that drops the GIL for moments, as in writing a file, starves other threads.
                sys.setswitchinterval(min(sys.getswitchinterval(), _SHORT_SWITCH_SECONDS))
            then, cpu_then = now, cpu_now

    def _add(self, place: Place, running: float, stalled: float, interval: float) -> None:
        """A late sample says nothing of the phases before its own."""
        mark, now = len(self._timeline.marks) - 1, time.perf_counter()
        most = now - self._timeline.mark(mark).host_time + 2 * interval
        self.samples.append(Sample(mark, now, min(running, most), min(stalled, most), place))

    def _time_outside_collections(self) -> float:
        return (self._collection_began or time.perf_counter()) - self._collecting_seconds

    def _note_collection(self, event: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        if event == "start":
            self._collection_began = time.perf_counter()
        elif self._collection_began:
            seconds = time.perf_counter() - self._collection_began
            self._collecting_seconds += seconds
            self._collection_began = None
            if self._timeline.is_open:
                line = next(stacks.user_lines(inspect.currentframe()), None)
                self.collections.append(Collection(len(self._timeline.marks) - 1, seconds, line))
