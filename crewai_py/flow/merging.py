"""Puts the changes of a wave's steps into the state, in the order of declaration.

Invariant: no write is lost. Changes to different places all apply, as do appends to one list. Where
two steps change one place, the field's `Merge` combines them, and with none they conflict.
"""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, Literal, NamedTuple

from crewai_py._checks import expect
from crewai_py.errors import ConfigError
from crewai_py.flow.changes import Change, Draft, Path, path_text
from crewai_py.flow.parts import assign, is_model, is_record, part, parts_of, put, remove

Combine = Callable[[Any, Any, Any], Any]
ByStep = Sequence[tuple[str, Sequence[Change]]]
"""Each step's name and its changes."""


class Merge:
    """How a field combines the writes of parallel steps: `balance: Annotated[int, Merge("add")]`.

    - "add" counts what each step added or took away, in a number, a text or a dict of those.
    - "last" keeps the value of the step that is declared last.
    - A function gets the value before the wave and those of two steps, and returns the merged one.
    """

    def __init__(self, how: Literal["add", "last"] | Combine) -> None:
        combine = _NAMED.get(how) if isinstance(how, str) else how
        wanted = '"add", "last" or a function of (before, first, second)'
        expect(callable(combine), "Merge()", wanted, how)
        self._combine = typing.cast(Combine, combine)


def _add(before: Any, first: Any, second: Any) -> Any:
    """None stands for a value that is not there."""
    if first == before or (first is None and second is None):
        return second
    if second == before:
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        old, merged = before or {}, copy.copy(first)
        for key in {**old, **second}:
            merged[key] = _add(old.get(key), first.get(key), second.get(key))
            if merged[key] is None and not (key in first and key in second):
                del merged[key]
        return merged
    if type(first) is type(second) and type(second) in (str, list, tuple):
        start = before or second[:0]
        if second[: len(start)] == start:
            return first + second[len(start) :]
    elif all(isinstance(each, Number) and not isinstance(each, bool) for each in (first, second)):
        return first + (second - (before or 0))
    raise TypeError(f"one step replaced it with a {type(second).__name__}, which does not add up")


_NAMED: dict[str, Combine] = {"add": _add, "last": lambda before, first, second: second}


class Conflict(NamedTuple):
    path: Path
    first: str
    second: str

    def __str__(self) -> str:
        return f"The steps {self.first!r} and {self.second!r} both changed {path_text(self.path)}"


def merge(state: Any, declared: Any, by_step: ByStep) -> None:
    """`declared` is the `State` of `Flow[State]`. After a conflict, the state is as it was."""
    if len(by_step) > 1:
        by_step, conflicts = _without_conflicts(
            state, _with_merged_fields(state, declared, by_step)
        )
        if conflicts:
            raise ConfigError(
                f"{conflicts[0]}, side by side, so one write would be lost. Have one listen to the "
                'other, or declare how the field merges, as in Annotated[int, Merge("add")].'
            )
    _apply(state, [change for _, changes in by_step for change in changes])


def overwrite(state: Any, by_step: ByStep) -> list[Conflict]:
    """Let the later step win each conflict, as the run that stored these changes has done."""
    standing, conflicts = _without_conflicts(state, by_step)
    _apply(state, [change for _, changes in standing for change in changes])
    return conflicts


def _with_merged_fields(state: Any, declared: Any, by_step: ByStep) -> ByStep:
    """The changes that several steps make to a field with a `Merge` become one, the last's."""
    writers: dict[tuple[Path, Merge], dict[int, list[Change]]] = defaultdict(dict)
    kept: list[list[Change]] = [[] for _ in by_step]
    for index, (_, changes) in enumerate(by_step):
        for change in changes:
            if field := _field_with_merge(state, declared, change.path):
                writers[field].setdefault(index, []).append(change)
            else:
                kept[index].append(change)
    for (path, rule), changes_of in writers.items():
        last = max(changes_of)
        if len(changes_of) == 1:
            kept[last] += changes_of[last]
            continue
        before = _value_after(state, path, [])
        values = [_value_after(state, path, changes) for changes in changes_of.values()]
        try:
            merged = functools.reduce(functools.partial(rule._combine, before), values)
        except Exception as error:
            conflict = Conflict(path, by_step[min(changes_of)][0], by_step[last][0])
            raise ConfigError(f"{conflict}, and its Merge failed: {error!r}.") from error
        kept[last].append(Change("set", path, merged))
    return [(name, changes) for (name, _), changes in zip(by_step, kept, strict=True)]


def _field_with_merge(state: Any, declared: Any, path: Path) -> tuple[Path, Merge] | None:
    """The outermost on the way to `path`."""
    holder = state
    for depth, name in enumerate(path, 1):
        kind: Any = declared if holder is state and isinstance(state, dict) else type(holder)
        if rule := _merges_of(kind).get(name):
            return path[:depth], rule
        holder = part(holder, name) if depth < len(path) else None
    return None


@functools.lru_cache(maxsize=256)
def _merges_of(kind: Any) -> dict[str, Merge]:
    notes: dict[str, Sequence[Any]] = {}
    if is_model(kind):
        notes = {name: field.metadata for name, field in kind.model_fields.items()}
    elif is_record(kind) or typing.is_typeddict(kind):
        for owner in reversed(kind.__mro__):
            hints = inspect.get_annotations(owner)
            notes |= {name: _notes_on(hint, owner.__module__) for name, hint in hints.items()}
    return {name: each for name in notes for each in notes[name] if isinstance(each, Merge)}


def _notes_on(hint: Any, module: str) -> Sequence[Any]:
    """Each field is looked up alone, since another's type may be imported only for type checks."""
    alone = type("Field", (), {"__annotations__": {"field": hint}, "__module__": module})
    try:
        hint = typing.get_type_hints(alone, include_extras=True)["field"]
    except NameError:
        return ()
    if typing.get_origin(hint) in (typing.Required, typing.NotRequired):
        hint = typing.get_args(hint)[0]
    return getattr(hint, "__metadata__", ())


def _value_after(state: Any, path: Path, changes: Sequence[Change]) -> Any:
    """A copy of the field at `path` with `changes` made to it, or None if it is not there."""
    name, parts = path[-1], parts_of(functools.reduce(part, path[:-1], state))
    box = Draft({name: parts[name]} if name in parts else {}).value
    _apply(box, [change._replace(path=change.path[len(path) - 1 :]) for change in changes])
    return box.get(name)


def _without_conflicts(state: Any, by_step: ByStep) -> tuple[ByStep, list[Conflict]]:
    """Where one step replaces what another changed, only the later one's change is left."""
    replaced: dict[Path, tuple[str, Change]] = {}
    touched: dict[Path, str] = {}
    standing: list[tuple[str, list[Change]]] = []
    conflicts: list[Conflict] = []
    for step, changes in reversed(by_step):
        own: list[Change] = []
        for change in changes:
            above = next((path for path in _prefixes(change.path) if path in replaced), None)
            if above is not None:
                later, other = replaced[above]
                if not _is_agreement(state, change, other):
                    conflicts.append(Conflict(above, step, later))
            elif change.action in ("set", "delete") and change.path in touched:
                conflicts.append(Conflict(change.path, step, touched[change.path]))
            else:
                own.append(change)
        for change in own:
            touched |= dict.fromkeys(_prefixes(change.path), step)
            if change.action in ("set", "delete"):
                replaced[change.path] = (step, change)
        standing.append((step, own))
    return standing[::-1], list(dict.fromkeys(conflicts))


def _is_agreement(state: Any, one: Change, other: Change) -> bool:
    """Equal values are not enough: two steps that each add 1 to a count both write 1."""
    value = one.value
    is_label = isinstance(value, bool | enum.Enum | str | None)
    if one[:2] != other[:2] or not is_label or type(value) is not type(other.value):
        return False
    if type(value) is str:
        holder = functools.reduce(part, one.path[:-1], state)
        name = one.path[-1]
        before = holder[name] if isinstance(holder, list) else parts_of(holder).get(name, "")
        if isinstance(before, str) and value.startswith(before):
            return False  # Each may have appended the same text.
    return bool(value == other.value)


def _prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(1, len(path) + 1))


def _apply(state: Any, changes: Sequence[Change]) -> None:
    own: dict[Path, Any] = {(): state}
    for action, path, value in changes:
        if action == "set":
            assign(_owned(path[:-1], own), path[-1], value)
        elif action == "extend":
            parent = _owned(path[:-1], own)
            assign(parent, path[-1], part(parent, path[-1]) + value)
        elif action == "delete":
            remove(_owned(path[:-1], own), path[-1])
        elif action == "append":
            _owned(path, own).extend(value)
        else:
            _owned(path, own).update(value)


def _owned(path: Path, own: dict[Path, Any]) -> Any:
    """Copied before its first change, since another field or a step's result may hold it too."""
    if path not in own:
        parent = _owned(path[:-1], own)
        own[path] = copy.copy(part(parent, path[-1]))
        put(parent, path[-1], own[path])
    return own[path]
