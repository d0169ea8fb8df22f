"""Which steps run next. It does no I/O, and depends only on what the routers returned.

A step's *trail* is the runs of the steps that led to it, less any loop that has been closed. It
is how `or_` tells a slower branch of the same pass, which it ignores, from a new pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from crewai_py.flow.graph import Declared, Graph
from crewai_py.flow.triggers import Trigger

Trail = dict[str, int]


@dataclass(frozen=True)
class Ready:
    step: Declared
    argument: Any
    trail: Trail

    @property
    def occurrence(self) -> int:
        """From 1, for each step."""
        return self.trail[self.step.name]


@dataclass(frozen=True)
class Signal:
    """A step has ended, or a router has returned a label."""

    name: str
    step: Declared | None
    """None for a label."""
    result: Any
    trail: Trail

    def meets(self, leaf: Trigger, listener: Declared) -> bool:
        if self.step is None:
            return leaf.kind == "text" and leaf.name == self.name
        return self.step is not listener and self.step.is_meant_by(leaf)


def signals_of(ready: Ready, result: Any, labels: Iterable[str]) -> list[Signal]:
    routed = [Signal(label, None, label, ready.trail) for label in labels]
    return [Signal(ready.step.name, ready.step, result, ready.trail), *routed]


class Walk:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._runs: Counter[str] = Counter()
        self._last_trail: dict[str, Trail] = {}
        self._heard: dict[Declared, list[Signal]] = {}
        self._woken: set[Declared] = set()

    def first_wave(self) -> list[Ready]:
        return [self._ready(step, []) for step in self._graph.first]

    def next_wave(self, signals: Iterable[Signal]) -> list[Ready]:
        """In the order of declaration."""
        woken = self._woken = set()
        for signal in signals:
            for step in self._graph.listeners.get(signal.name, ()):
                if self._is_news(signal, step):
                    self._heard.setdefault(step, []).append(signal)
                    woken.add(step)
        due = [step for step in sorted(woken, key=lambda step: step.index) if self._is_met(step)]
        return [self._ready(step, self._heard.pop(step)) for step in due]

    def stranded(self) -> list[str]:
        """Those that heard a part of their trigger and never ran, or at which the flow ran dry."""
        return [s.name for s in self._heard if s.name not in self._runs or s in self._woken]

    def _is_news(self, signal: Signal, step: Declared) -> bool:
        if not any(signal.meets(leaf, step) for leaf in step.leaves()):
            return False
        last = self._last_trail.get(step.name)
        if not (last and step.trigger and any(each.kind == "or" for each in step.trigger.walk())):
            return True
        return step.name in signal.trail or any(
            signal.trail.get(name, 0) > run for name, run in last.items()
        )

    def _is_met(self, step: Declared) -> bool:
        def was_heard(leaf: Trigger) -> bool:
            return any(signal.meets(leaf, step) for signal in self._heard[step])

        return bool(step.trigger and step.trigger.is_met(was_heard))

    def _ready(self, step: Declared, heard: list[Signal]) -> Ready:
        trail: Trail = {}
        for signal in heard:
            trail |= {name: run for name, run in signal.trail.items() if run > trail.get(name, 0)}
        if step.name in trail:  # A loop has come round.
            trail = dict(self._last_trail[step.name])
        self._runs[step.name] += 1
        trail[step.name] = self._runs[step.name]
        self._last_trail[step.name] = trail
        last = step.trigger and step.trigger.kind == "and"
        argument = heard[-1 if last else 0].result if heard else None
        return Ready(step, argument, trail)
