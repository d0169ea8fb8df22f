"""Stores a step's changes and result so that one object in several places comes back as one.

- What was there before the step is `{"$": "at", "value": address}`.
- A new object that the entry holds twice is `{"$": "shared", "id": n, "value": ...}` the first
  time, and then `{"$": "same", "id": n}`.
- A new version of a collection or a long text is `{"$": "edited", "of": address, "value": ...}`,
  with only the difference, so that `log = log + [line]` does not store the log again.

An address is a path in the state or the argument, as they were before the step's wave. A member of
a set has no path, so its address starts with the entry that stored it and its number there.
"""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from crewai_py.flow.changes import Change, apply, between
from crewai_py.flow.packing import Packer
from crewai_py.flow.parts import (
    Unnamed,
    containers_in,
    contents,
    is_container,
    is_flat,
    is_hashed_by_value,
    is_record,
    part,
    parts_of,
    walk,
)
from crewai_py.flow.places import Path, Places, path_text
from crewai_py.schema import InvalidValue

_LONG_TEXT = 200
_MUTABLE: dict[type, Callable[[Any], Any]] = {tuple: list, frozenset: set}
_Number = tuple[str, int]


@dataclass
class Known:
    """What a run has read from its entries."""

    classes: dict[str, type] = field(default_factory=dict)
    records: dict[_Number, Any] = field(default_factory=dict)
    """The hashable ones, by their entry and their number in it."""
    numbers: dict[int, _Number] = field(default_factory=dict)
    """The same, by id."""


class Writer(Packer):
    """`values` are all that it will pack, and `reused` the ids of what `places` can find."""

    def __init__(
        self, known: Known, values: Iterable[Any], places: Places, reused: Collection[int] = ()
    ) -> None:
        super().__init__(known.classes)
        self._known, self._places, self._reused = known, places, set(reused)
        holders = Counter(id(each) for each in walk(values, reused) if not _is_plain(each))
        self._shared = {number for number, count in holders.items() if count > 1}
        self._ids: dict[int, int] = {}
        self._open: set[int] = set()
        self._earlier: dict[int, tuple[Any, Path]] = {}
        """By a new value's id: the one that it replaces, and the address of that."""

    def pack_change(self, change: Change) -> list[Any]:
        path = self._places.path(change.target)
        if (address := self._address(change.target)) is None:
            raise _no_address(path)
        action, *rest = self._pack_edit(change, address, path)
        return [action, self._pack_address(address), *rest]

    def _pack_edit(self, change: Change, address: Path, path: Path) -> list[Any]:
        action, target, name, value = change
        stored = self.pack(list(name) if action == "splice" else name, (*path, Unnamed.KEY))
        if action != "set":
            return [action, stored, self.pack(value, path)]
        if isinstance(target, dict) or is_record(type(target)):
            self._note_earlier(value, parts_of(target).get(name), (*address, name))
        elif isinstance(target, list):
            self._note_earlier(value, target[name], (*address, name))
        return [action, stored, self.pack(value, (*path, name))]

    def _note_earlier(self, new: Any, old: Any, address: Path) -> None:
        if type(new) is type(old) and (is_container(type(old)) or _is_extension(old, new)):
            self._earlier[id(new)] = (old, address)

    def pack(self, value: Any, path: Path) -> Any:
        number = id(value)
        if number in self._reused:
            if (address := self._address(value)) is not None:
                return {"$": "at", "value": self._pack_address(address)}
            if not _is_frozen(value):
                raise _no_address(self._places.path(value))
            self._reuse_parts(value)
        if number not in self._shared:
            return self._pack_new(value, path)
        if number in self._open:
            raise InvalidValue(f"{path_text(path)} holds itself")
        if number in self._ids:
            return {"$": "same", "id": self._ids[number]}
        self._ids[number] = len(self._ids)
        self._open.add(number)
        stored = {"$": "shared", "id": self._ids[number], "value": self._pack_new(value, path)}
        self._open.remove(number)
        return stored

    def _pack_new(self, value: Any, path: Path) -> Any:
        old, address = self._earlier.pop(id(value), (None, ()))
        if is_record(type(old)):
            before = parts_of(old)
            for name, held in parts_of(value).items():
                self._note_earlier(held, before.get(name), (*address, name))
        elif type(old) is str:
            return {"$": "edited", "of": self._pack_address(address), "value": value[len(old) :]}
        elif _is_worth_comparing(old, value):
            self._reuse_parts(old)
            of, changes = self._pack_address(address), between(old, contents(old), value)
            edits = [self._pack_edit(change, address, path) for change in changes]
            return {"$": "edited", "of": of, "value": edits}
        return super().pack(value, path)

    def _reuse_parts(self, old: Any) -> None:
        self._reused.update(id(held) for _, held in containers_in(old))

    def _address(self, container: Any) -> Path | None:
        names: list[Any] = []
        for holder, name in reversed(self._places.slots(container)):
            if name is Unnamed.ATTRIBUTES:
                where = path_text(self._places.path(holder))
                raise InvalidValue(f"{where} is a {type(holder).__name__} with attributes")
            if name is Unnamed.KEY:
                return self._address_in_key(container, names)
            names.insert(0, name)
            container = holder
        return tuple(names)

    def _address_in_key(self, key: Any, names: list[Any]) -> Path | None:
        while names and isinstance(key, tuple):
            key = key[names.pop(0)]
        number = self._known.numbers.get(id(key))
        return (number, *names) if number else None

    def _pack_address(self, address: Path) -> list[Any]:
        writer = _KeyWriter(self._known)
        return [writer.pack(name, address[:depth] or address) for depth, name in enumerate(address)]


class _KeyWriter(Packer):
    """For the keys in an address, which must come back with the very records that they hold."""

    def __init__(self, known: Known) -> None:
        super().__init__(known.classes)
        self._numbers = known.numbers

    def pack(self, value: Any, path: Path) -> Any:
        if number := self._numbers.get(id(value)):
            return {"$": "at", "value": [super().pack(number, path)]}
        if is_record(type(value)) and not is_hashed_by_value(type(value)):
            raise _no_address(path)
        return super().pack(value, path)


class Reader(Packer):
    """`entry` names the entry, and `roots` are the holders of the state and the argument."""

    def __init__(self, known: Known, entry: str, *roots: Any) -> None:
        super().__init__(known.classes)
        self._known, self._entry, self._roots = known, entry, roots
        self._shared: dict[int, Any] = {}
        self._records = 0

    def unpack_change(self, stored: list[Any]) -> Change:
        action, address, name, value = stored
        return Change(action, self._at(address), self.unpack(name), self.unpack(value))

    def unpack(self, stored: Any) -> Any:
        tag = stored.get("$") if isinstance(stored, dict) else None
        if tag == "at":
            return self._at(stored["value"])
        if tag == "shared":
            self._shared[stored["id"]] = self.unpack(stored["value"])
        if tag in ("shared", "same"):
            return self._shared[stored["id"]]
        if tag == "edited":
            return self._edited(self._at(stored["of"]), stored["value"])
        value = super().unpack(stored)
        if tag == "record":
            self._records += 1  # Each counts, since a later release of a class may be hashable.
            if type(value).__hash__ is not None:
                self._known.records[self._entry, self._records] = value
                self._known.numbers[id(value)] = (self._entry, self._records)
        return value

    def _edited(self, old: Any, edits: Any) -> Any:
        if isinstance(edits, str):
            return old + edits
        new = _MUTABLE.get(type(old), copy.copy)(old)
        apply(Change(action, new, self.unpack(name), self.unpack(v)) for action, name, v in edits)
        return type(old)(new) if type(old) in _MUTABLE else new

    def _at(self, stored: list[Any]) -> Any:
        address = self.unpack(stored)
        try:
            value = self._roots[0]
            if address and isinstance(address[0], tuple):
                value = self._known.records[address[0]]
            elif address:
                value = next(parts_of(r) for r in self._roots if address[0] in parts_of(r))
                value = value[address[0]]
            for name in address[1:]:
                value = part(value, name)
        except (LookupError, AttributeError, TypeError):
            raise InvalidValue(f"there is no {path_text(tuple(address))}") from None
        return value


def _no_address(path: Path) -> InvalidValue:
    return InvalidValue(f"{path_text(path)} is in a set or a key, and no step has put it there")


def _is_worth_comparing(old: Any, new: Any) -> bool:
    if type(old) is deque and old.maxlen != new.maxlen:
        return False
    return type(old) in (list, dict, set, deque, *_MUTABLE) and bool(old and new)


def _is_extension(old: Any, new: Any) -> bool:
    return type(old) is str and len(old) > _LONG_TEXT and new.startswith(old)


def _is_plain(value: Any) -> bool:
    return isinstance(value, tuple | frozenset) and is_flat(value)


def _is_frozen(value: Any) -> bool:
    options = getattr(value, "__dataclass_params__", None)
    is_frozen = getattr(options, "frozen", getattr(value, "model_config", {}).get("frozen"))
    return isinstance(value, tuple | frozenset) or bool(is_frozen)
