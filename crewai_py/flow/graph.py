"""A flow's graph: the decorators that declare it, its checks, and which of its steps run next."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import re
import textwrap
import types
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from crewai_py._util.checks import expect, suggestion
from crewai_py._util.threads import fork_safe_lock
from crewai_py.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
_Method = Callable[..., Any]
_RESERVED_NAMES = ("state", "kickoff", "kickoff_async", "kickoff_stream")


# Declaring steps


@dataclass(frozen=True)
class Trigger:
    kind: Literal["step", "text", "or", "and"]
    """A "step" was given as a method. A "text" is a router's label, or a step's name."""
    name: str = ""
    parts: tuple[Trigger, ...] = ()

    def walk(self) -> Iterator[Trigger]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def leaves(self) -> list[Trigger]:
        return [each for each in self.walk() if not each.parts]

    def is_met(self, has_happened: Callable[[Trigger], bool]) -> bool:
        if not self.parts:
            return has_happened(self)
        met = (part.is_met(has_happened) for part in self.parts)
        return any(met) if self.kind == "or" else all(met)


Condition: TypeAlias = str | enum.Enum | Callable[..., Any] | Trigger


def start(condition: Condition | None = None) -> Callable[[F], F]:
    """A first step. With a condition it runs on that, and first only if no other step does."""
    if callable(condition) and not _mark_of(condition):
        raise ConfigError(f"Write @start() with its brackets, above {condition.__name__}.")
    return _marker(None if condition is None else _trigger(condition), starts=True)


def listen(condition: Condition) -> Callable[[F], F]:
    """A step that runs after another step, or on a router's label."""
    return _marker(_trigger(condition))


def router(condition: Condition) -> Callable[[F], F]:
    """A step that returns the label to go on with: a text, an enum, a list of them, or None."""
    return _marker(_trigger(condition), routes=True)


def or_(*conditions: Condition) -> Trigger:
    """Met by the first of `conditions`, once in each pass of a loop."""
    return _joined("or", conditions)


def and_(*conditions: Condition) -> Trigger:
    """Met when all of `conditions` have been, and then waits for all of them again."""
    return _joined("and", conditions)


@dataclass(frozen=True)
class Mark:
    """What the decorators leave on a method."""

    trigger: Trigger | None = None
    starts: bool = False
    routes: bool = False


def marks_of(flow: type) -> dict[str, Mark]:
    """The steps of a class, in the order of declaration."""
    marks: dict[str, Mark] = {}
    for base in reversed(flow.__mro__):  # A method that overrides a step takes its place.
        marks |= {name: mark for name, each in vars(base).items() if (mark := _mark_of(each))}
    return marks


def label_text(label: object) -> str | None:
    if isinstance(label, enum.Enum):
        return str(label.value)
    return label if isinstance(label, str) else None


def _mark_of(method: object) -> Mark | None:
    mark = getattr(method, "_flow_mark", None)
    return mark if isinstance(mark, Mark) else None


def _marker(
    trigger: Trigger | None, starts: bool = False, routes: bool = False
) -> Callable[[F], F]:
    def mark(method: Any) -> Any:
        below = _mark_of(method) or Mark()  # Decorators can be stacked.
        joined = trigger or below.trigger
        if trigger and below.trigger:
            joined = or_(below.trigger, trigger)
        method._flow_mark = Mark(joined, starts or below.starts, routes or below.routes)
        return method

    return mark


def _joined(kind: Literal["or", "and"], conditions: tuple[Condition, ...]) -> Trigger:
    if not conditions:
        raise ConfigError(f"{kind}_() needs at least one step or label.")
    return Trigger(kind, parts=tuple(map(_trigger, conditions)))


def _trigger(condition: Any) -> Trigger:
    if isinstance(condition, Trigger):
        return condition
    if text := label_text(condition):
        return Trigger("text", text)
    if callable(condition) and not _mark_of(condition):
        raise ConfigError(
            f"{getattr(condition, '__name__', condition)} is not a step, so nothing can wait for "
            "it. Give it @start(), @listen(other_step) or @router(other_step)."
        )
    wanted = "a step, a label, or_(...) or and_(...)"
    expect(callable(condition), "Invalid condition: a step's decorator", wanted, condition)
    return Trigger("step", condition.__name__)


# The graph


@dataclass(frozen=True, eq=False)
class DeclaredStep:
    """One step of a flow's class."""

    name: str
    index: int
    trigger: Trigger | None
    starts: bool
    routes: bool
    labels: tuple[str, ...] | None
    """Those that it can return. None for a router whose labels show only when it runs."""
    asks: bool
    takes_result: bool
    context_parameter: str | None

    def leaves(self) -> list[Trigger]:
        return self.trigger.leaves() if self.trigger else []

    def is_meant_by(self, leaf: Trigger) -> bool:
        """If it is named after the label that it listens for, that text is only ever the label."""
        is_label = Trigger("text", self.name) in self.leaves()
        return leaf.name == self.name and not (leaf.kind == "text" and is_label)


class Graph:
    """The steps of one class. Every mistake that shows in their links is refused here."""

    def __init__(self, flow: type) -> None:
        self.name = flow.__name__
        self.steps = {
            name: self._declared(name, index, mark, getattr(flow, name))
            for index, (name, mark) in enumerate(marks_of(flow).items())
        }
        starts = [step for step in self.steps.values() if step.starts]
        self.first = [step for step in starts if not step.trigger] or starts
        self.routers = [step for step in self.steps.values() if step.routes]
        self.listeners: dict[str, list[DeclaredStep]] = {}
        """By the name or label that they wait for."""
        for step in self.steps.values():
            for name in {leaf.name for leaf in step.leaves()}:
                self.listeners.setdefault(name, []).append(step)
        if not starts:
            raise ConfigError(f"The flow {self.name} has no first step. Give a method @start().")
        self._check_names()
        self._check_all_can_run()
        self._check_loops_can_end()

    def routers_of(self, leaf: Trigger) -> list[DeclaredStep]:
        """Those that may return this label."""
        routers = self.routers if leaf.kind == "text" else []
        return [each for each in routers if each.labels is None or leaf.name in each.labels]

    def step_of(self, leaf: Trigger, listener: DeclaredStep) -> list[DeclaredStep]:
        """The step whose end this is, if any."""
        step = self.steps.get(leaf.name)
        return [step] if step and step is not listener and step.is_meant_by(leaf) else []

    def _declared(self, name: str, index: int, mark: Mark, method: _Method) -> DeclaredStep:
        if name in _RESERVED_NAMES or not callable(method):
            raise ConfigError(f"A step of {self.name} cannot be named {name!r}. Rename it.")
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            raise ConfigError(f"The step {self.name}.{name} has a `yield`. Return its result.")
        parameters = list(inspect.signature(method).parameters.values())[1:]
        context = next((p for p in parameters if re.search(r"\bRunContext\b", str(p))), None)
        rest = [p for p in parameters if p is not context and p.kind is not p.VAR_KEYWORD]
        takes_result = bool(rest) and rest[0].kind is not rest[0].KEYWORD_ONLY
        for extra in rest[1:] if takes_result else rest:
            if extra.default is extra.empty and extra.kind is not extra.VAR_POSITIONAL:
                raise ConfigError(
                    f"Nothing can fill {extra.name!r} of the step {self.name}.{name}. A step takes "
                    "the result of its trigger and a RunContext; read the rest from self.state."
                )
        if takes_result and not mark.trigger and rest[0].default is not rest[0].empty:
            takes_result = False
        return DeclaredStep(
            name,
            index,
            mark.trigger,
            mark.starts,
            mark.routes,
            labels=labels_of(method) if mark.routes else (),
            asks=_asks_a_person(method),
            takes_result=takes_result,
            context_parameter=context.name if context else None,
        )

    def _sources(self, leaf: Trigger, listener: DeclaredStep) -> list[DeclaredStep]:
        return self.step_of(leaf, listener) + self.routers_of(leaf)

    def _check_names(self) -> None:
        labels = [label for each in self.routers for label in each.labels or ()]
        for step in self.steps.values():
            for leaf in step.leaves():
                if not self._sources(leaf, step):
                    others = [name for name in self.steps if name != step.name]
                    hint = suggestion(leaf.name, others + labels)
                    raise ConfigError(
                        f"The step {self.name}.{step.name} waits for {leaf.name!r}, which is no "
                        f"other step and no router's label. {hint}"
                    )

    def _check_all_can_run(self) -> None:
        reached = set(self.first)

        def is_due(step: DeclaredStep) -> bool:
            def can_happen(leaf: Trigger) -> bool:
                return not reached.isdisjoint(self._sources(leaf, step))

            return step not in reached and bool(step.trigger and step.trigger.is_met(can_happen))

        count = 0
        while count < len(reached):
            count = len(reached)
            for step in self.steps.values():
                if is_due(step):
                    reached.add(step)
        if never := [name for name, step in self.steps.items() if step not in reached]:
            raise ConfigError(
                f"These steps of {self.name} can never run, since each waits for one of them: "
                f"{', '.join(never)}. To enter a loop, use or_(first_step, 'label')."
            )

    def _check_loops_can_end(self) -> None:
        """Drops each step that the remaining ones cannot trigger. Any left trigger each other."""
        left = set(self.steps.values())

        def is_triggered(step: DeclaredStep) -> bool:
            def keeps_happening(leaf: Trigger) -> bool:
                return not left.isdisjoint(self.step_of(leaf, step))

            return bool(step.trigger and step.trigger.is_met(keeps_happening))

        count = len(left) + 1
        while count > len(left):
            count = len(left)
            for step in self.steps.values():
                if step in left and not is_triggered(step):
                    left.remove(step)
        if left:
            names = ", ".join(name for name, step in self.steps.items() if step in left)
            raise ConfigError(
                f"These steps of {self.name} would repeat without end: {names}. "
                "Close the loop with a @router's label, so that there is a way out."
            )


graph_of: Callable[[Any], Graph] = functools.lru_cache(maxsize=256)(Graph)


# Which steps run next


class Scheduler:
    """Picks each wave. It does no I/O, and depends only on the signals that it is given."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._runs: Counter[str] = Counter()
        self._last_lineage: dict[str, _Lineage] = {}
        self._heard: dict[DeclaredStep, list[Signal]] = {}
        self._signalled: set[DeclaredStep] = set()

    def first_wave(self) -> list[ScheduledStep]:
        return [self._schedule(step, []) for step in self._graph.first]

    def next_wave(self, signals: Iterable[Signal]) -> list[ScheduledStep]:
        """In the order of declaration."""
        signalled = self._signalled = set()
        for signal in signals:
            for step in self._graph.listeners.get(signal.name, ()):
                if self._counts_for(signal, step):
                    self._heard.setdefault(step, []).append(signal)
                    signalled.add(step)
        due = [
            step for step in sorted(signalled, key=lambda step: step.index) if self._is_met(step)
        ]
        return [self._schedule(step, self._heard.pop(step)) for step in due]

    def left_waiting(self) -> list[str]:
        """At the end, the steps whose `and_` was partly met, and that wait for no label.

        One that has run before counts only if the last wave signalled it.
        """
        return [
            step.name
            for step in self._heard
            if (step.name not in self._runs or step in self._signalled)
            and all(leaf.name in self._graph.steps for leaf in step.leaves())
        ]

    def _counts_for(self, signal: Signal, step: DeclaredStep) -> bool:
        """Whether `step` waits for it, and has not already run for that pass of an `or_`."""
        if not any(signal.meets(leaf, step) for leaf in step.leaves()):
            return False
        last = self._last_lineage.get(step.name)
        if not (last and step.trigger and any(each.kind == "or" for each in step.trigger.walk())):
            return True
        return step.name in signal.lineage or any(
            signal.lineage.get(name, 0) > run for name, run in last.items()
        )

    def _is_met(self, step: DeclaredStep) -> bool:
        def was_heard(leaf: Trigger) -> bool:
            return any(signal.meets(leaf, step) for signal in self._heard[step])

        return bool(step.trigger and step.trigger.is_met(was_heard))

    def _schedule(self, step: DeclaredStep, heard: list[Signal]) -> ScheduledStep:
        lineage: _Lineage = {}
        for signal in heard:
            lineage |= {
                name: run for name, run in signal.lineage.items() if run > lineage.get(name, 0)
            }
        if step.name in lineage:  # A loop has come round.
            lineage = dict(self._last_lineage[step.name])
        self._runs[step.name] += 1
        lineage[step.name] = self._runs[step.name]
        self._last_lineage[step.name] = lineage
        if not heard:
            return ScheduledStep(step, None, lineage)
        is_and = step.trigger and step.trigger.kind == "and"
        deciding = heard[-1] if is_and else heard[0]
        return ScheduledStep(step, deciding.result, lineage)


_Lineage = dict[str, int]
"""By name, the runs of the steps that led to a step, less any loop that has been closed.

It is how `or_` tells a slower branch of the same pass, which it ignores, from a new pass.
"""


@dataclass(frozen=True)
class ScheduledStep:
    """One run of a step, whose trigger has been met."""

    step: DeclaredStep
    argument: Any
    lineage: _Lineage

    @property
    def occurrence(self) -> int:
        """From 1, for each step."""
        return self.lineage[self.step.name]

    def signals(self, result: Any, labels: Iterable[str]) -> list[Signal]:
        """Those that it gives when it has completed."""
        routed = [Signal(label, None, label, self.lineage) for label in labels]
        return [Signal(self.step.name, self.step, result, self.lineage), *routed]


@dataclass(frozen=True)
class Signal:
    """A step has ended, or a router has returned a label."""

    name: str
    step: DeclaredStep | None
    """None for a label."""
    result: Any
    lineage: _Lineage

    def meets(self, leaf: Trigger, listener: DeclaredStep) -> bool:
        if self.step is None:
            return leaf.kind == "text" and leaf.name == self.name
        return self.step is not listener and self.step.is_meant_by(leaf)


# What a step's annotations and source tell before it runs


def labels_of(router: _Method) -> tuple[str, ...] | None:
    """All that a router can return, or None if that cannot be told."""
    try:
        labels = list(_labels_in_type(typing.get_type_hints(router).get("return", Any)))
    except Exception:  # An annotation can be any expression, with names that are out of reach.
        labels = [None]
    # A wrapper may return something else than the source that it wraps.
    if None in labels and not hasattr(router, "__wrapped__") and (tree := _syntax_tree(router)):
        labels = list(_labels_returned(tree))
    return None if None in labels else tuple(dict.fromkeys(map(str, labels)))


def _asks_a_person(step: _Method) -> bool:
    code = getattr(inspect.unwrap(step), "__code__", None)
    if (
        not code
        or not {"ask", "ask_async"} & set(code.co_names)
        or not (tree := _syntax_tree(step))
    ):
        return False
    calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return not {"self.ask", "self.ask_async"}.isdisjoint(calls)


def _labels_in_type(hint: Any) -> Iterator[str | None]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        yield from (label_text(each) for each in arguments if each is not None)
    elif origin in (typing.Union, types.UnionType, list) and arguments:
        for each in arguments:
            yield from _labels_in_type(each)
    elif isinstance(hint, enum.EnumType):
        yield from map(label_text, hint.__members__.values())
    elif hint is not types.NoneType:
        yield None


_parsing = fork_safe_lock()  # On Python 3.11, two threads in `ast.parse` can raise SystemError.


def _syntax_tree(method: _Method) -> ast.AST | None:
    try:
        with _parsing:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, TypeError, SyntaxError, IndexError):  # Typed at a prompt, or frozen.
        return None
    return tree if getattr(tree, "name", None) == method.__name__ else None


def _labels_returned(node: ast.AST) -> Iterator[str | None]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield from _labels_in_expression(child.value)
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _labels_returned(child)


def _labels_in_expression(value: ast.expr | None) -> Iterator[str | None]:
    match value:
        case None | ast.Constant(None):
            pass
        case ast.Constant(str(label)):
            yield label
        case ast.IfExp(body=one, orelse=other):
            yield from (*_labels_in_expression(one), *_labels_in_expression(other))
        case ast.List(items):
            yield from (label for item in items for label in _labels_in_expression(item))
        case _:
            yield None
