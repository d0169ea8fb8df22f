"""Changing runs in a store. Each function makes all its checks before its first write."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from crewai_py.errors import ConfigError, JournalError, RunBusy
from crewai_py.journal import chain, reading, server_records
from crewai_py.journal.chain import Body
from crewai_py.journal.decisions import EXPIRY, Decision
from crewai_py.journal.records import STATUSES
from crewai_py.journal.store import Head, Store

_FINAL = ("completed", "cancelled")
_GROUPS = ("batch", "conversation")  # They have runs of their own, and go on after completing.


class Draft(NamedTuple):
    """A body, serialised, beside the little of it that the store acts on."""

    text: str
    type: str
    subject: str
    """A request's id, or a status."""
    spent: dict[str, float]


def draft(body: Body) -> Draft:
    match body:
        case {"type": "pending", "pending": {"id": str(subject), "kind": str()}}:
            pass
        case {"type": "decision", "id": str(subject), "decision": {}}:
            pass
        case {"type": "status", "status": subject} if subject in STATUSES:
            pass
        case {"type": str(other)} if other not in ("pending", "decision", "status"):
            subject = ""
        case _:
            raise JournalError(f"An entry of type {body.get('type')!r} lacks a field it needs.")
    text = chain.encode(body if "time" in body else {**body, "time": round(time.time(), 3)})
    return Draft(text, body["type"], subject, dict(body.get("spent") or ()))


def append(store: Store, head: Head, drafts: Sequence[Draft]) -> None:
    """Store `drafts`, and any changes that the caller made to `head`."""
    links = []
    for each in drafts:
        if each.type == "decision" and store.request(head, each.subject)[1]:
            continue  # The first decision stands.
        links.append(chain.link(head.run_id, head.length + 1, head.hash, each.text))
        head.length, head.hash, _ = links[-1]
        _index(store, head, each)
    head.updated_at = time.time()
    store.save(head, links)


def _index(store: Store, head: Head, last: Draft) -> None:
    if last.type == "status":
        head.status, head.outcome = last.subject, head.length
    elif last.type == "pending":
        store.set_request(head, last.subject, head.length, store.request(head, last.subject)[1])
    elif last.type == "decision":
        store.set_request(head, last.subject, store.request(head, last.subject)[0], head.length)
    if head.status in _FINAL:
        store.drop_undecided(head)
    if last.spent:
        totals = json.loads(head.spent)
        for name, amount in last.spent.items():
            totals[name] = round(totals.get(name, 0) + amount, 12)  # As `Usage` adds costs.
        if "cost" in last.spent:
            totals["priced_calls"] = totals.get("priced_calls", 0) + 1
        head.spent = chain.compact(totals)


def settle(store: Store, head: Head, pending_id: str, decision: Decision) -> Decision:
    """Store `decision` unless there is one. Gives the one that stands."""
    if decided := store.request(head, pending_id)[1]:
        return reading.decision_at(store, head, decided)
    append(store, head, [draft({"type": "decision", "id": pending_id, "decision": vars(decision)})])
    return reading.decision_at(store, head, head.length)


def decide(store: Store, head: Head, pending_id: str, decision: Decision) -> Decision:
    asked, decided = store.request(head, pending_id)
    if decided:
        first = reading.decision_at(store, head, decided)
        if first != decision:
            raise _too_late(pending_id, first)
        return first
    if not asked:
        ids = ", ".join(repr(each.id) for each in reading.open_requests(store, head))
        state = f"It is {head.status}" if head.status in _FINAL else f"Open ones: {ids or 'none'}"
        raise ConfigError(f"Run {head.run_id!r} has no open request {pending_id!r}. {state}.")
    pending = reading.pending_at(store, head, asked)
    if reading.has_expired(pending):
        raise _too_late(pending_id, Decision(False, by=EXPIRY))
    pending.check(decision)
    return settle(store, head, pending_id, decision)


def _too_late(pending_id: str, first: Decision) -> ConfigError:
    if first.by == EXPIRY:
        return ConfigError(f"Request {pending_id!r} has expired, which counts as a denial.")
    what = "approved" if first.approve else "denied"
    who = f" by {first.by!r}" if first.by else ""
    return ConfigError(f"Request {pending_id!r} was already {what}{who}. That decision stands.")


def cancel(store: Store, head: Head) -> None:
    if head.status == "completed" and head.kind not in _GROUPS:
        raise ConfigError(f"Run {head.run_id!r} has completed, so there is nothing to cancel.")
    _mark_cancelled(store, head)
    if head.kind in _GROUPS:
        store.afterwards(functools.partial(_cancel_members, head))


def _cancel_members(group: Head, store: Store) -> None:
    """Each apart, since a large batch is never still for long enough to be changed as a whole."""
    for each in _members(store, group):
        if each.status not in _FINAL:
            store.afterwards(functools.partial(_cancel_member, each.run_id))


def _cancel_member(run_id: str, store: Store) -> None:
    if (head := store.head(run_id)) and head.status != "completed":
        _mark_cancelled(store, head)


def _mark_cancelled(store: Store, head: Head) -> None:
    if head.status != "cancelled":
        append(store, head, [draft({"type": "status", "status": "cancelled"})])


def refuse_if_held(store: Store, head: Head) -> None:
    if store.is_held(head):
        raise RunBusy(f"A worker has run {head.run_id!r}. Try again when it has ended or paused.")


def delete(store: Store, head: Head) -> None:
    if session := server_records.session_of(store, head):
        remove(store, server_records.with_dependants(store, session))
    else:
        remove(store, [head, *_members(store, head)])


def delete_sessions(store: Store, owner: str, keys: Sequence[str]) -> None:
    """Erase a page of the owner's sessions with all that is theirs, and these keys."""
    sessions = server_records.sessions_of(store, owner)
    doomed = [each for head in sessions for each in server_records.with_dependants(store, head)]
    remove(store, [*doomed, *filter(None, map(store.head, keys))])


def remove(store: Store, doomed: Sequence[Head]) -> None:
    for each in doomed:
        if each.kind != "webhook":  # One that is being sent is then not tried again.
            refuse_if_held(store, each)
    store.remove(doomed)


def _members(store: Store, head: Head) -> list[Head]:
    """The rows of a batch, or the turns of a conversation."""
    found = store.heads({"batch": head.run_id}, None, None) if head.kind in _GROUPS else []
    return [each for each in found if each.owner == head.owner]
