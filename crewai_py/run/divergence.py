"""The rule of a resume: each recorded effect is reached again, or the run makes no new one.

The gate asks here before every new effect, and at the end of every step. A recorded effect that has
not been reached is on a branch beside the path to that step, and there are three kinds of branch:

- One that is under way is waited for, since it may yet turn out to have changed.
- One that is sure to be started later, such as a crew's next task, is passed.
- Any other is lost, and the run has diverged.

Nobody knows which guests the user's code will go on to start. So a guest goes ahead of one that has
not come back only if it is plainly other work, and if that one never comes, their host diverges.
"""

from __future__ import annotations

import asyncio
import enum
import itertools
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from crewai_py.errors import CrewError
from crewai_py.run.effects import label_in
from crewai_py.run.node import GROUPS, Node
from crewai_py.run.places import Place
from crewai_py.run.record import Record

WAIT_SECONDS = 3.0
"""For work beside an effect to catch up. It is bounded, since that may need a lock that we hold."""
_POLL_SECONDS = 0.002
_NOUNS = {
    "kickoff": "crew or agent",
    "call": "tool call",
    "llm_call": "model call",
    "hook": "callback",
    "publish": "task's file or callback",
    "turn": "conversation turn",
}


class _Branch(enum.Enum):
    PASSED = enum.auto()
    UNDER_WAY = enum.auto()
    MAY_COME = enum.auto()
    """A guest that another thread or task may be about to start. If none does, it is lost."""
    HELD_BACK = enum.auto()
    """A guest that waits for one that may come, and so will soon either go on or end the run."""
    LOST = enum.auto()


async def catch_up(step: Node, record: Record) -> None:
    """Return once `step` may make a new effect, or raise `RunDiverged`."""
    await asyncio.sleep(0)  # So that all the workers of its wave have started.
    deadline = time.monotonic() + WAIT_SECONDS
    has_own = bool(record.unreached.branches_of(step.prefix))
    while True:
        step.check()
        is_late = time.monotonic() > deadline
        states = set()
        for path, key, state in _branches_beside(step, record, is_late):
            if state is _Branch.LOST or (state is _Branch.MAY_COME and is_late):
                raise _diverged(step, record, key, instead=path)
            states.add(state)
        is_held_back = _Branch.MAY_COME in states
        if has_own and not is_held_back:
            return  # It must run to reach them, and the work beside it is waiting for that.
        states -= {_Branch.PASSED, _Branch.UNDER_WAY} if is_late else {_Branch.PASSED}
        for each in step.lineage():
            each.is_held_back = is_held_back
            each.has_new_work |= not is_held_back
            each.has_gone_ahead |= not states
        if not states:
            return
        await asyncio.sleep(_POLL_SECONDS)


def check_ended(step: Node, record: Record) -> None:
    """Raise `RunDiverged` if the work of `step` is over and has left out a recorded effect."""
    for key in record.unreached.branches_of(step.prefix):
        child = record.live.get(key)
        is_lost = child is None or _state_of(child, record) in (_Branch.LOST, _Branch.MAY_COME)
        if is_lost and record.unreached.leads_to_one(key):
            raise _diverged(step, record, key)


def check_expected(step: Node, record: Record) -> None:
    for key in record.unreached.branches_of(step.prefix):
        if label_in(key) not in step.expected:
            raise _diverged(step, record, key)


def _branches_beside(
    step: Node, record: Record, is_late: bool
) -> Iterator[tuple[Node, str, _Branch]]:
    """At each level, the step on the way to `step`, and each unreached branch beside it."""
    levels = [each for each in step.lineage() if each.kind not in GROUPS]
    for path, parent in itertools.pairwise(levels):
        if not path.key:
            return  # The rows of a batch are runs of their own.
        overtaken = None
        for key in () if path.has_gone_ahead else record.unreached.branches_of(parent.prefix):
            if key in (path.key, path.prefix):
                continue
            if sibling := record.live.get(key):
                state = _state_of(sibling, record)
            elif key in record.places.by_key:
                state = _state_of_absent_guest(step, path, key, record, is_late)
                overtaken = key
            else:
                state = _Branch.PASSED if label_in(key) in parent.expected else _Branch.LOST
            if record.unreached.leads_to_one(key):  # Another thread may have reached it meanwhile.
                yield path, key, state
        if overtaken and path.is_concurrent:
            yield path, overtaken, _state_of_other_guests(path, parent)


def _state_of_other_guests(guest: Node, host: Node) -> _Branch:
    """One of them may turn out to be the absent guest, edited. An effect that was made under that
    edit would be lost when it is undone, so `guest` waits until they have come to the gate too."""
    others = [each for each in list(host.trail) if isinstance(each, Node) and each is not guest]
    running = [each for each in others if each.has_come_to_gate and each.duration is None]
    if any(each.is_held_back for each in running):
        return _Branch.HELD_BACK
    return _Branch.PASSED if all(each.has_new_work for each in running) else _Branch.UNDER_WAY


def _state_of(sibling: Node, record: Record) -> _Branch:
    """Of a branch whose step this attempt has made."""
    if sibling.duration is not None:
        return _Branch.PASSED if sibling.was_stopped else _Branch.LOST
    # Two branches that each have a new effect to make must not wait for each other.
    if sibling.stopped or sibling.has_new_work:
        return _Branch.PASSED
    if sibling.has_come_to_gate:
        return _Branch.UNDER_WAY
    if sibling.key in record.places.by_key:
        return _Branch.MAY_COME
    if sibling.kind == "tool":
        return _Branch.PASSED  # It is in doubt, and a person will say whether it runs again.
    wave = sibling.parent
    is_queued = wave is not None and wave.kind == "wave" and wave.duration is None
    return _Branch.PASSED if is_queued else _Branch.LOST


def _state_of_absent_guest(
    step: Node, path: Node, key: str, record: Record, is_late: bool
) -> _Branch:
    """`path` is the step that would go ahead of the guest `key`."""
    absent, own = record.places.by_key[key], record.places.by_key.get(path.key)
    if own is None:
        return _Branch.MAY_COME
    is_alike = own.is_declared_like(absent) or (path.is_concurrent and is_late)
    is_other_work = own.is_for_another_owner_than(absent) or (
        is_alike and (own.has_run_beside(absent) or _calls_on_other_inputs(step, path, absent))
    )
    if not is_other_work:
        return _Branch.MAY_COME if path.is_concurrent else _Branch.LOST
    # Another thread may be about to start it, and would then show an edit that they share.
    absent.was_waited_for |= is_late
    should_wait = path.is_concurrent and not absent.was_waited_for
    return _Branch.UNDER_WAY if should_wait else _Branch.PASSED


def _calls_on_other_inputs(step: Node, guest: Node, absent: Place) -> bool:
    """Whether `absent` had another value wherever the call `step` has one from its guest's inputs.

    `charge(order="B2")` for the order B2 is not `charge(order="A7")` again. But a call for A7 that
    differs in a model's wording, or in a time that is among the inputs too, may be.
    """
    tool, arguments = step.name, step.content.get("arguments")
    if step.request:
        tool, arguments = step.request.tool, step.request.arguments
    inputs = " ".join(map(str, guest.scope.inputs.values()))
    recorded = [each.arguments for each in absent.effects if each.name == tool and each.arguments]
    if not (recorded and isinstance(arguments, Mapping)):
        return False
    own = [name for name, value in arguments.items() if _is_in(inputs, value)]
    others = (name in old and not _is_in(inputs, old[name]) for old in recorded for name in own)
    return bool(own) and all(others)


def _is_in(text: str, value: Any) -> bool:
    whole_word = rf"(?<!\w){re.escape(str(value))}(?!\w)"
    return value != "" and bool(re.search(whole_word, text, re.IGNORECASE))


def _diverged(step: Node, record: Record, key: str, instead: Node | None = None) -> CrewError:
    """`key` is the branch that is lost, and `instead` the step that the code has in its place."""
    effect, before = record.unreached.first_in(key), _described(key, record)
    now = instead and _described(instead.key, record)
    if now == before:
        change = f"The code starts {now} with other inputs, for another owner or in another order"
    else:
        change = f"The code no longer reaches {before}" + (f", and has {now} there" if now else "")
    lost = effect.key if effect else key
    message = f"The recorded step {lost} no longer happens. {change}."
    return step.end_run(record.divergence(message, step=lost))


def _described(key: str, record: Record) -> str:
    kind, _, name = label_in(key).partition(":")
    name = place.name if (place := record.places.by_key.get(key)) else unquote(name)
    noun = _NOUNS.get(kind, kind)
    return f"the {noun} {name!r}" if name else f"a {noun}"
