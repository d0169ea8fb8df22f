"""Keeps one object that is in two places one object, although it is copied and stored as two.

After `state.current = state.orders[0]`, a later step's change to either must reach both.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from crewai_py.flow.changes import ATOMS, Change, Draft, Path
from crewai_py.flow.parts import is_record, part, parts_of, put

Link = tuple[Path, Path]
"""A place, and the earlier place whose object it holds. Each starts with "state" or "result"."""


def links_in(draft: Draft, result: Any, changes: Sequence[Change]) -> list[Link]:
    """Only those that storing and merging this step would break; the rest still stand."""
    placed = [id(held) for path, held in _places([result, *(c.value for c in changes)]) if path]
    rewritten, state = set(placed), draft.value
    if not draft.has_twins and len(rewritten) == len(placed) and not rewritten & draft.copies():
        return []  # As a rule, so the whole state need not be searched.
    for change in changes:
        held = state
        for name in change.path[:-1] if change.action not in ("append", "add") else change.path:
            rewritten.add(id(held := part(held, name)))
    first: dict[int, Path] = {}
    return [
        (path, first[id(held)])
        for path, held in _places({"state": state, "result": result})
        if first.setdefault(id(held), path) != path and id(held) in rewritten
    ]


def relinked(state: Any, result: Any, links: Iterable[Link]) -> Any:
    """Mends `state` in place, and returns the result."""
    roots = {"state": state, "result": result}
    for place, source in links:
        put(_at(roots, place[:-1]), place[-1], _at(roots, source))
    return roots["result"]


def _at(value: Any, path: Path) -> Any:
    for name in path:
        value = part(value, name)
    return value


def _places(root: Any) -> Iterator[tuple[Path, Any]]:
    """Each place that holds a mutable container, in order. A container is entered only once."""
    entered: set[int] = set()
    waiting: list[tuple[Path, Any]] = [((), root)]
    while waiting:
        path, value = waiting.pop()
        yield path, value
        if id(value) not in entered and not isinstance(value, set | deque):
            entered.add(id(value))
            inside = enumerate(value) if isinstance(value, list) else parts_of(value).items()
            waiting += reversed([((*path, name), v) for name, v in inside if _is_mutable(v)])


def _is_mutable(value: Any) -> bool:
    if type(value) in ATOMS:
        return False
    frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return isinstance(value, dict | list | set | deque) or (is_record(type(value)) and not frozen)
