"""What a step did to one container: how to find that, and how to do it again.

A change is to an object and not to a place, so it shows wherever that object is held.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from crewai_py.flow.parts import assign, contents, remove

_RUN = 8  # So many items in a row show where two lists agree again, even if items repeat.


class Change(NamedTuple):
    action: Literal["set", "delete", "append", "splice", "add", "discard"]
    target: Any
    name: Any = None
    """To set or delete: a key, a field or an index. To splice: the start and the stop."""
    value: Any = None
    """To set: the new value. Otherwise a list of the items."""


def between(target: Any, before: Any, after: Any) -> Iterator[Change]:
    """What makes `target`, whose `contents` were `before`, hold what `after` holds."""
    now = contents(after)
    if is_identical(before, now):
        return iter(())
    if isinstance(now, dict):
        return _in_parts(target, before, now)
    return (_in_set if isinstance(target, set | frozenset) else _in_sequence)(target, before, now)


def apply(changes: Iterable[Change]) -> None:
    for action, target, name, value in changes:
        if action == "set":
            assign(target, name, value)
        elif action == "delete":
            remove(target, name)
        elif action == "append":
            target.extend(value)
        elif action == "add":
            target.update(value)
        elif action == "discard":
            target.difference_update(value)
        elif isinstance(target, deque):
            start, stop = name
            target.rotate(-start)
            for _ in range(start, stop):
                target.popleft()
            target.extendleft(reversed(value))
            target.rotate(start)
        else:
            target[slice(*name)] = value


def is_identical(before: Any, now: Any) -> bool:
    """Whether two lists, or two dicts, hold the very same objects."""
    if len(before) != len(now) or not all(map(operator.is_, before, now)):
        return False
    return type(now) is list or all(map(operator.is_, before.values(), now.values()))


def _is_same(old: Any, new: Any) -> bool:
    """Other objects may compare in any way, so putting one in counts as a change."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, float):
        return repr(old) == repr(new)  # 0.0 is not -0.0.
    return isinstance(old, str | int | bytes) and old == new


def _in_parts(target: Any, before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[Change]:
    kept = _keys_in_order(before, now) if isinstance(target, dict) else before.keys() & now.keys()
    yield from (Change("delete", target, name) for name in before if name not in kept)
    for name, held in now.items():
        if name not in kept or not _is_same(before[name], held):
            yield Change("set", target, name, held)


def _keys_in_order(before: dict[Any, Any], now: dict[Any, Any]) -> set[Any]:
    """Those that can stay where they are. The rest are put at the end, in their new order."""
    places = {name: (index, name) for index, name in enumerate(before)}
    kept, last = set(), -1
    for name in now:
        index, old = places.get(name, (-1, None))
        if index <= last or not _is_same(old, name):
            break
        kept.add(name)
        last = index
    return kept


def _in_set(target: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
    members = {each: each for each in before}
    kept = {each for each in now if each in members and _is_same(members[each], each)}
    if gone := [each for each in before if each not in kept]:
        yield Change("discard", target, value=gone)
    if added := [each for each in now if each not in kept]:
        yield Change("add", target, value=added)


def _in_sequence(target: Any, old: list[Any], new: list[Any]) -> Iterator[Change]:
    replaced = list(_differences(old, new))
    displaced = {id(old[index]) for index in replaced}
    reordered = any(id(new[index]) in displaced for index in replaced)
    # Half of a sort or an insertion would be worse than none, so those are splices, which
    # never merge with the changes of another step.
    if len(new) < len(old) or reordered or (replaced and len(new) > len(old)):
        yield from _splices(target, old, new)
        return
    yield from (Change("set", target, index, new[index]) for index in replaced)
    if len(new) > len(old):
        yield Change("append", target, value=new[len(old) :])


def _splices(target: Any, old: list[Any], new: list[Any]) -> Iterator[Change]:
    """What stays is not written again. Removals come first, since a deque may be full."""
    end = next(_differences(old[::-1], new[::-1]), min(len(old), len(new)))
    old, new = old[: len(old) - end], new[: len(new) - end]
    removals, insertions = [], []
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and (old[i] is new[j] or _is_same(old[i], new[j])):
            i, j = i + 1, j + 1
            continue
        next_i, next_j = _next_agreement(old, new, i, j)
        removals += [Change("splice", target, (i, next_i), [])] if next_i > i else []
        insertions += [Change("splice", target, (j, j), new[j:next_j])] if next_j > j else []
        i, j = next_i, next_j
    yield from (*reversed(removals), *insertions)


def _next_agreement(old: list[Any], new: list[Any], i: int, j: int) -> tuple[int, int]:
    """The nearest indexes from `i` and `j` on at which both have the same run of objects."""
    in_old: dict[tuple[int, ...], int] = {}
    in_new: dict[tuple[int, ...], int] = {}
    for ahead in range(max(len(old) - i, len(new) - j)):
        one = tuple(map(id, old[i + ahead : i + ahead + _RUN]))
        other = tuple(map(id, new[j + ahead : j + ahead + _RUN]))
        in_old.setdefault(one, i + ahead)
        in_new.setdefault(other, j + ahead)
        for run in (one, other):
            if run and run in in_old and run in in_new:
                return in_old[run], in_new[run]
    return len(old), len(new)


def _differences(old: list[Any], new: list[Any]) -> Iterator[int]:
    others = itertools.compress(itertools.count(), map(operator.is_not, old, new))
    return (index for index in others if not _is_same(old[index], new[index]))
