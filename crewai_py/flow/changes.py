"""A step works on its own copy of the state. This makes the copy, and finds what changed.

Only containers are copied: dicts, lists, sets, deques, tuples, dataclasses and pydantic models. Any
other object, such as a connection, is shared.

Copying and comparing visit the whole state at each step. So what holds only numbers and texts is
copied and compared in bulk, with no call of ours for each item.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from crewai_py.errors import ConfigError
from crewai_py.flow.parts import is_record, parts_of, put

Path = tuple[Any, ...]

ATOMS = frozenset({str, int, float, bool, type(None)})
_LONG_TEXT = 200


class Change(NamedTuple):
    action: Literal["set", "delete", "append", "add", "extend"]
    path: Path
    value: Any = None
    """To append to a list or add to a set: a list of the new items. To extend a text: its end."""


class Draft:
    """A copy of `base`, in `value`."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self._copies: dict[int, Any] = {}
        self._comparing: set[int] = set()
        self._alone = False
        self.has_twins = False
        """Whether some object was met in two places."""
        self.value = self.copy_of(base)

    def changes(self, *, alone: bool) -> list[Change]:
        """Beside other steps, a text that grew is a write like any other, and may conflict."""
        self._alone = alone
        if type(self.value) is not type(self._base):
            raise ConfigError(f"A step must leave self.state a {type(self._base).__name__}.")
        return list(self._in_parts(self._base, self.value, ()))

    def copy_of(self, value: Any) -> Any:
        """What it shares with `base`, the copy shares with `self.value`."""
        if type(value) in ATOMS:
            return value
        if id(value) in self._copies:
            self.has_twins = True
            return self._copies[id(value)]
        if _is_flat(value):
            made: Any = value.copy()
        elif isinstance(value, dict) or is_record(type(value)):
            made = self._copies[id(value)] = copy.copy(value)
            for name, held in parts_of(value).items():
                if type(held) not in ATOMS:
                    put(made, name, self.copy_of(held))
        elif isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
            made = getattr(value, "_make", tuple)(map(self.copy_of, value))
        elif isinstance(value, list | deque | set | bytearray):
            made = self._copies[id(value)] = copy.copy(value)
            if isinstance(made, list | deque):
                made.clear()
                made.extend(map(self.copy_of, value))
        else:
            return value
        self._copies[id(value)] = made
        return made

    def _between(self, old: Any, new: Any, path: Path) -> Iterator[Change]:
        in_a_cycle = id(old) in self._comparing
        if old is new or in_a_cycle or _is_untouched(old, new):
            return
        self._comparing.add(id(old))
        if type(old) is not type(new):
            yield Change("set", path, new)
        elif (isinstance(old, dict) and _keeps_order(old, new)) or (
            is_record(type(old)) and self._is_copy(old, new)
        ):
            yield from self._in_parts(old, new, path)
        elif isinstance(old, list):
            yield from self._in_list(old, new, path)
        elif isinstance(old, set) and old < new:
            yield Change("add", path, list(new - old))
        elif self._alone and type(old) is str and len(old) > _LONG_TEXT and new.startswith(old):
            yield from [Change("extend", path, new[len(old) :])] * (new != old)
        elif not self._is_same(old, new):
            yield Change("set", path, new)
        self._comparing.remove(id(old))

    def _in_parts(self, old: Any, new: Any, path: Path) -> Iterator[Change]:
        before, after = parts_of(old), parts_of(new)
        yield from (Change("delete", (*path, name)) for name in before if name not in after)
        for name, held in after.items():
            if name not in before:
                yield Change("set", (*path, name), held)
            elif before[name] is not held:
                yield from self._between(before[name], held, (*path, name))

    def _in_list(self, old: list[Any], new: list[Any], path: Path) -> Iterator[Change]:
        differing = itertools.compress(itertools.count(), map(operator.is_not, old, new))
        pairs = [(index, old[index], new[index]) for index in differing]
        replaced = {i for i, a, b in pairs if not (self._is_copy(a, b) or self._is_same(a, b))}
        displaced = {id(self._copies.get(id(old[i]), old[i])) for i in replaced}
        # Half of a sort or an insertion would be worse than none, so those are one change.
        reordered = any(id(new[i]) in displaced for i in replaced)
        if len(new) < len(old) or reordered or (replaced and len(new) > len(old)):
            yield Change("set", path, new)
            return
        for index, before, after in pairs:
            if index in replaced:
                yield Change("set", (*path, index), after)
            else:
                yield from self._between(before, after, (*path, index))
        if len(new) > len(old):
            yield Change("append", path, new[len(old) :])

    def copies(self) -> set[int]:
        """The ids of the containers that it has made."""
        return set(map(id, self._copies.values()))

    def _is_copy(self, old: Any, new: Any) -> bool:
        return self._copies.get(id(old), old) is new

    def _is_same(self, old: Any, new: Any) -> bool:
        """Other objects may compare in any way, so putting one in counts as a change."""
        if old is new or type(old) is not type(new):
            return old is new
        if isinstance(old, tuple | deque):
            inner = (c for a, b in zip(old, new, strict=False) for c in self._between(a, b, ()))
            return len(old) == len(new) and not list(inner)
        return isinstance(old, str | int | float | bytes | bytearray | set) and old == new


def _is_flat(value: Any) -> bool:
    if type(value) is dict:
        return ATOMS.issuperset(map(type, value.values()))
    return type(value) is list and ATOMS.issuperset(map(type, value))


def _is_untouched(old: Any, new: Any) -> bool:
    """A quick way out for most of a large state: a flat container whose copy was left alone."""
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is list:
        return len(old) == len(new) and all(map(operator.is_, old, new))
    if kind is not dict:
        return is_record(kind) and _is_untouched(parts_of(old), parts_of(new))
    return list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))


def _keeps_order(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    kept = [name for name in old if name in new]
    return kept == list(itertools.islice(new, len(kept)))


def path_text(path: Path, root: str = "state") -> str:
    plain = [f".{n}" if isinstance(n, str) and n.isidentifier() else f"[{n!r}]" for n in path]
    return root + "".join(plain)
