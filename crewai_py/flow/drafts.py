"""A step works on its own copy of the state. This makes the copy, and finds what changed.

Invariant: making the changes leaves the originals as the step would have left them, had it worked
on them. So each container has one copy, however many places hold it, and no copy outlives the step:
wherever the step put one, the changes and the result have its original.

Only containers are copied. Any other object, such as a connection, is shared. The cost is linear
in the size of the state, at each step.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from crewai_py.errors import ConfigError
from crewai_py.flow.changes import Change, between, is_identical
from crewai_py.flow.parts import (
    ATOMS,
    Unnamed,
    containers_in,
    contents,
    has_attributes,
    is_container,
    is_flat,
    is_hashed_by_value,
    is_model,
    is_record,
    put,
    walk,
)
from crewai_py.flow.places import Places, path_text


class _Copy(NamedTuple):
    original: Any
    made: Any
    before: Any
    """The `contents` of the copy when it was made."""


class Draft:
    """A copy of `base`, in `value`."""

    def __init__(self, base: Any) -> None:
        self._made: dict[int, Any] = {}
        """By the original's id."""
        self._copies: dict[int, _Copy] = {}
        """By the copy's id."""
        self._unfilled: list[tuple[Any, Any]] = []
        self._restored: dict[int, tuple[Any, Any]] = {}
        self.reused: set[int] = set()
        """The ids of the originals that the changes and the result hold."""
        self._base, self.value = base, self.copy_of(base)
        self._in_base = len(self._copies)

    def copy_of(self, value: Any) -> Any:
        """What it shares with `base`, the copy shares with `self.value`."""
        made = self._copy(value)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return made

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or not is_container(kind):
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, tuple | frozenset):
            made = _rebuilt(value, self._copy)
            if made is not value:
                self._made[id(value)], self._copies[id(made)] = made, _Copy(value, made, None)
            return made
        is_plain = kind is dict or kind is list
        made = self._made[id(value)] = value.copy() if is_plain else copy.copy(value)
        if is_plain and is_flat(made) and (kind is list or is_flat(made.values())):
            self._copies[id(made)] = _Copy(value, made, made.copy())
        elif is_hashed_by_value(kind):  # It must be whole before a set or a dict takes it.
            self._fill(value, made)
        else:  # Later, so that no depth of nesting overflows the stack.
            self._unfilled.append((value, made))
        return made

    def _fill(self, original: Any, made: Any) -> None:
        before = _replace_parts(made, self._copy)
        if has_attributes(original):
            object.__setattr__(made, "__dict__", self._copy(vars(original)))
        self._copies[id(made)] = _Copy(original, made, before)

    def changes(self, *, alone: bool) -> list[Change]:
        """Beside other steps, one that edits what only its argument holds keeps its own copy."""
        if not alone:
            in_argument = list(itertools.islice(self._copies.values(), self._in_base, None))
            if any(map(_is_changed, in_argument)):
                for each in in_argument:
                    del self._copies[id(each.made)]
        touched = itertools.filterfalse(_is_untouched, self._copies.values())
        found = [change for each in touched for change in _changes_to(each, alone=alone)]
        self._check_hashes(found)
        restored = self.with_originals
        return [Change(a, target, restored(name), restored(v)) for a, target, name, v in found]

    def _check_hashes(self, changes: list[Change]) -> None:
        """A set or a dict would look for such a record under the hash that it had before."""
        hashed = (each.target for each in changes if is_hashed_by_value(type(each.target)))
        pairs = ((each, self._made[id(each)]) for each in hashed)
        moved = {id(each) for pair in pairs if _hash(pair[0]) != _hash(pair[1]) for each in pair}
        for root in (self._base, self.value) if moved else ():
            for holder in walk([root]):
                keys = (held for name, held in containers_in(holder) if name is Unnamed.KEY)
                if not moved.isdisjoint(map(id, walk(keys))):
                    raise ConfigError(
                        f"The step changed the hash of a record in "
                        f"{path_text(Places(root).path(holder))}. Put a new record in its place."
                    )

    def with_originals(self, value: Any) -> Any:
        """`value` with the original in place of each copy. New containers are edited in place."""
        unvisited: list[Any] = []

        def restore(held: Any) -> Any:
            if type(held) in ATOMS or not is_container(type(held)):
                return held
            if known := self._copies.get(id(held)):
                self.reused.add(id(known.original))
                return known.original
            if id(held) not in self._restored:
                self._restored[id(held)] = (held, held)
                if isinstance(held, tuple | frozenset):
                    self._restored[id(held)] = (held, _rebuilt(held, restore))
                elif is_hashed_by_value(type(held)):
                    _replace_parts(held, restore)
                else:
                    unvisited.append(held)
            return self._restored[id(held)][1]

        value = restore(value)
        for held in unvisited:
            _replace_parts(held, restore)
            if has_attributes(held):
                restore(vars(held))
        return value

    def detach_changed(self) -> list[Any]:
        """Let each changed copy, and all that hold one, count as new. Returns their originals."""
        holders = defaultdict(list)
        for each in self._copies.values():
            for _, held in containers_in(each.made):
                holders[id(held)].append(id(each.made))
        waiting = [number for number, each in self._copies.items() if _is_changed(each)]
        originals = []
        for number in waiting:
            if number in self._copies:
                originals.append(self._copies.pop(number).original)
                waiting += holders[number]
        return originals


def _is_untouched(each: _Copy) -> bool:
    """A quick way out for most of a large state."""
    return type(each.made) in (dict, list) and is_identical(each.before, each.made)


def _is_changed(each: _Copy) -> bool:
    return next(_changes_to(each, alone=False), None) is not None


def _changes_to(each: _Copy, *, alone: bool) -> Iterator[Change]:
    original, made, before = each
    if before is None:
        return
    yield from between(original, before, made)
    if alone and is_model(type(made)):  # Setting a field to its default counts for `exclude_unset`.
        for name in sorted(made.model_fields_set - original.model_fields_set):
            if name in before and getattr(made, name, None) is before[name]:
                yield Change("set", original, name, before[name])


def _hash(record: Any) -> int | None:
    try:
        return hash(record)
    except TypeError:  # It is frozen, and holds a list.
        return None


def _rebuilt(value: Any, new: Callable[[Any], Any]) -> Any:
    """A tuple or a frozenset of `new(item)` for each item: itself, if that changes nothing."""
    if is_flat(value):
        return value
    items = list(map(new, value))
    if all(one is other for one, other in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", type(value))(items)


def _replace_parts(container: Any, new: Callable[[Any], Any]) -> Any:
    """Put `new(part)` in the place of each part and key. Returns the new `contents`."""
    held = contents(container)
    if isinstance(held, list):
        items = held if is_flat(held) else list(map(new, held))
        if items is not held and any(a is not b for a, b in zip(items, held, strict=True)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(items)
            return contents(container)
        return held
    if not is_record(type(container)) and not is_flat(held):
        keys = list(map(new, held))
        if any(a is not b for a, b in zip(keys, held, strict=True)):
            container.clear()
            held = dict(zip(keys, held.values(), strict=True))
            for key, value in held.items():
                container[key] = value
    for name, value in () if is_flat(held.values()) else held.items():
        if (other := new(value)) is not value:
            put(container, name, other)
            held[name] = other
    return held
