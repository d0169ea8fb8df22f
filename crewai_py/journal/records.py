"""The rules of a journal, on any `Store`: how runs are shown, read, changed and erased.

A function that changes a run makes all its checks before its first write, since a refusal does not
undo the transaction.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, TypeVar

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json, digest
from crewai_py.errors import ConfigError, JournalError, RunBusy, RunNotFound
from crewai_py.journal import chain, files
from crewai_py.journal.chain import Link
from crewai_py.journal.decisions import EXPIRY, Decision, Pending
from crewai_py.journal.store import Head, Store
from crewai_py.outputs import Usage

STATUSES = ("running", "paused", "failed", "completed", "interrupted", "cancelled")
_FINAL = ("completed", "cancelled")
_GROUPS = ("batch", "conversation")  # They have runs of their own, and go on after completing.
_INDEXED = ("pending", "decision", "status")  # The types of entry that a store keeps track of.
_PAGE = 100

R = TypeVar("R", Pending, Decision, Usage)


@frozen
class Entry:
    number: int
    """Its place in the run, from 1."""
    hash: str
    """Covers this entry and all before it."""
    data: Json

    @property
    def type(self) -> str:
        return str(self.data["type"])

    @property
    def step(self) -> str:
        """Empty for an entry about the run as a whole."""
        return str(self.data.get("step") or "")


@frozen(kw_only=True)
class RunInfo:
    run_id: str
    kind: str
    """One of "crew", "flow", "batch" and "conversation"."""
    name: str
    owner: str | None
    batch: str | None
    """The id of the batch or conversation that the run belongs to."""
    status: str
    """One of `STATUSES`. A run whose worker has died is "interrupted"."""
    created_at: float
    """Seconds since the epoch, as is `updated_at`."""
    updated_at: float
    inputs: Json = field(default_factory=dict)
    raw: str = ""
    error: str = ""
    pending: list[Pending] = field(default_factory=list)
    """The requests that can still be decided."""
    token_usage: Usage
    model_calls: int
    tool_calls: int
    _position: int = field(default=0, repr=False, compare=False)
    """Lets paging go on from a run that has been deleted since."""


# Reading


def not_found(run_id: str) -> RunNotFound:
    """The same words for another owner's run, whose existence is a secret too."""
    return RunNotFound(f"The journal has no run {run_id!r}.")


def find(store: Store, run_id: str, owner: str | None = None) -> Head:
    head = store.head(run_id)
    if head is None or owner not in (None, head.owner):
        raise not_found(run_id)
    return head


def runs(store: Store, equal: Mapping[str, str], before: int | None, limit: int) -> list[RunInfo]:
    """Without the records that a server keeps beside them, whose statuses are their own."""
    heads = (head for head in _newest_first(store, equal, before, limit) if head.status in STATUSES)
    return [_listed(store, head) for head in itertools.islice(heads, limit)]


def _newest_first(
    store: Store, equal: Mapping[str, str], before: int | None, page: int
) -> Iterator[Head]:
    while heads := store.heads(equal, before, page):
        yield from heads
        if len(heads) < page:
            return
        before = heads[-1].position


def is_cancelled(store: Store, run_id: str) -> bool:
    head = store.head(run_id)
    return head is not None and head.status == "cancelled"


def verified(store: Store, head: Head, first: int = 1) -> list[Link]:
    links = store.links(head, max(first - 1, 1))
    if first > 1 and not (links and links[0].number == first - 1):
        return verified(store, head)  # It can say what is missing.
    before = links.pop(0) if first > 1 else None
    chain.check(head.run_id, links, head.length, head.hash, before)
    return links


def entries(store: Store, head: Head, first: int = 1) -> list[Entry]:
    read = files.reader(store, head)
    return [
        Entry(n, hash, chain.decode(head.run_id, n, files.put_back(text, read)))
        for n, hash, text in verified(store, head, first)
    ]


def needed_entries(store: Store, head: Head) -> list[Entry]:
    """Those that a worker needs. A conversation's last entry names its latest checkpoint."""
    last = entry(store, head, head.length) if head.kind == "conversation" else {}
    return entries(store, head, last.get("since", 1))


def entry(store: Store, head: Head, number: int) -> Json:
    """One entry's body, with no check of the chain."""
    text = files.put_back(store.text(head, number), files.reader(store, head))
    return chain.decode(head.run_id, number, text)


def pending_at(store: Store, head: Head, number: int) -> Pending:
    return _build(Pending, {"run_id": head.run_id, **entry(store, head, number)["pending"]})


def decision_at(store: Store, head: Head, number: int) -> Decision:
    return _build(Decision, entry(store, head, number)["decision"])


def has_expired(pending: Pending) -> bool:
    return pending.expires_at is not None and pending.expires_at <= time.time()


def open_requests(store: Store, head: Head) -> list[Pending]:
    asked = (pending_at(store, head, number) for number in store.undecided(head))
    return [pending for pending in asked if not has_expired(pending)]


def describe(store: Store, head: Head) -> RunInfo:
    try:
        outcome = entry(store, head, head.outcome) if head.outcome else {}
        inputs, pending = entry(store, head, 1).get("inputs") or {}, open_requests(store, head)
    except (JournalError, LookupError, TypeError):
        verified(store, head)  # It can say what is wrong.
        raise
    raw, error = outcome.get("raw") or "", outcome.get("error") or ""
    info = _info(head, _cost(store, head), inputs=inputs, pending=pending, raw=raw, error=error)
    return _with_its_turns(store, head, info) if head.kind == "conversation" else info


def _with_its_turns(store: Store, head: Head, info: RunInfo) -> RunInfo:
    turns = [_info(each, _cost(store, each)) for each in _members(store, head)]
    return changed(
        info,
        token_usage=sum((each.token_usage for each in turns), Usage()),
        model_calls=sum(each.model_calls for each in turns),
        tool_calls=sum(each.tool_calls for each in turns),
    )


def _cost(store: Store, head: Head) -> float | None:
    """None unless every model call had a cost."""
    spent = json.loads(head.spent)
    total: float | None = spent.get("cost")
    if total is None or spent.get("priced_calls") == spent.get("model_calls"):
        return total
    # The count may be short only because an earlier release kept none, so ask the entries.
    amounts = (entry.data.get("spent", {}) for entry in entries(store, head))
    return total if all("cost" in each for each in amounts if "model_calls" in each) else None


def _listed(store: Store, head: Head) -> RunInfo:
    """One unreadable run must not hide the others."""
    try:
        return describe(store, head)
    except JournalError as error:
        return _info(head, None, error=str(error))


def _info(head: Head, cost: float | None, **details: Any) -> RunInfo:
    spent = json.loads(head.spent)
    shared = ("run_id", "kind", "name", "owner", "batch", "status", "created_at", "updated_at")
    return RunInfo(
        **{name: getattr(head, name) for name in shared},
        **details,
        token_usage=_build(Usage, spent | {"cost": cost}),
        model_calls=spent.get("model_calls", 0),
        tool_calls=spent.get("tool_calls", 0),
        _position=head.position,
    )


def _build(kind: type[R], values: Json) -> R:
    """Skips the fields that a later release has added."""
    return kind(**{f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values})


# Writing


class EncodedEntry:
    """A body as text, beside the little of it that the store acts on."""

    __slots__ = ("spent", "subject", "text", "type")

    def __init__(self, body: Json) -> None:
        kind = body.get("type")
        is_plain = isinstance(kind, str) and kind not in _INDEXED
        self.subject = "" if is_plain else _subject_of(body)
        """A request's id, or a status."""
        self.type: str = body["type"]
        if "time" not in body:
            body = {**body, "time": round(time.time(), 3)}
        self.text = chain.encode(body)
        self.spent: dict[str, float] = dict(body.get("spent") or ())


def _subject_of(body: Json) -> str:
    match body:
        case {"type": "status", "status": str(status)} if status in STATUSES:
            return status
        case {"type": "pending", "pending": {"id": str(pending_id), "kind": str()}}:
            return pending_id
        case {"type": "decision", "id": str(pending_id), "decision": {}}:
            return pending_id
    raise JournalError(f"An entry of type {body.get('type')!r} lacks a field it needs.")


def append(store: Store, head: Head, new: Sequence[EncodedEntry]) -> None:
    """Store the `new` entries, and any changes that the caller made to `head`."""
    links, amounts = [], []
    for each in new:
        if each.type == "decision" and store.request(head, each.subject)[1]:
            continue  # The first decision stands.
        text, new_files = each.text, 0
        if head.status in STATUSES:  # And not a server's record.
            text, new_files = files.set_aside(store, head, text)
        amounts += [{"files": float(new_files)}] if new_files else []
        link = chain.link(head.run_id, head.length + 1, head.hash, text)
        links.append(link)
        head.length, head.hash = link.number, link.hash
        if each.type in _INDEXED:
            _index(store, head, each)
        if head.status in _FINAL:
            store.drop_undecided(head)
        if each.spent:
            amounts.append(each.spent)
    if amounts:
        head.spent = _add_up(head.spent, amounts)
    head.updated_at = time.time()
    store.save(head, links)


def _index(store: Store, head: Head, last: EncodedEntry) -> None:
    if last.type == "status":
        head.status, head.outcome = last.subject, head.length
        return
    asked, decided = store.request(head, last.subject)
    if last.type == "pending":
        store.set_request(head, last.subject, head.length, decided)
    else:
        store.set_request(head, last.subject, asked, head.length)


def _add_up(spent: str, amounts: list[dict[str, float]]) -> str:
    totals = json.loads(spent)
    for each in amounts:
        for name, amount in each.items():
            totals[name] = round(totals.get(name, 0) + amount, 12)  # As `Usage` adds costs.
        if "cost" in each:
            totals["priced_calls"] = totals.get("priced_calls", 0) + 1
    return chain.compact(totals)


def settle(store: Store, head: Head, pending_id: str, decision: Decision) -> Decision:
    """Store `decision` unless there is one. Gives the one that stands."""
    if decided := store.request(head, pending_id)[1]:
        return decision_at(store, head, decided)
    body = {"type": "decision", "id": pending_id, "decision": vars(decision)}
    append(store, head, [EncodedEntry(body)])
    return decision_at(store, head, head.length)


def decide(store: Store, head: Head, pending_id: str, decision: Decision) -> Decision:
    asked, decided = store.request(head, pending_id)
    if decided:
        first = decision_at(store, head, decided)
        if first != decision:
            raise _too_late(pending_id, first)
        return first
    if not asked:
        ids = ", ".join(repr(each.id) for each in open_requests(store, head))
        state = f"It is {head.status}" if head.status in _FINAL else f"Open ones: {ids or 'none'}"
        raise ConfigError(f"Run {head.run_id!r} has no open request {pending_id!r}. {state}.")
    pending = pending_at(store, head, asked)
    if has_expired(pending):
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
        append(store, head, [EncodedEntry({"type": "status", "status": "cancelled"})])


# Erasing


def refuse_if_held(store: Store, head: Head) -> None:
    if store.is_held(head):
        raise RunBusy(f"A worker has run {head.run_id!r}. Try again when it has ended or paused.")


def delete(store: Store, head: Head) -> None:
    if session := session_of(store, head):
        _remove(store, with_dependants(store, session))
    else:
        _remove(store, [head, *_members(store, head)])


def delete_sessions(store: Store, owner: str, keys: Sequence[str]) -> None:
    """Erase a page of the owner's sessions with all that is theirs, and these keys."""
    sessions = sessions_of(store, owner)
    doomed = [each for head in sessions for each in with_dependants(store, head)]
    doomed += [head for key in keys if (head := store.head(key))]
    _remove(store, doomed)


def _remove(store: Store, doomed: Sequence[Head]) -> None:
    for each in doomed:
        if each.kind != "webhook":  # One that is being sent is then not tried again.
            refuse_if_held(store, each)
    erase(store, doomed)


def erase(store: Store, heads: Sequence[Head]) -> None:
    store.remove(files.with_their_files(store, heads))


def _members(store: Store, head: Head) -> list[Head]:
    """The rows of a batch, or the turns of a conversation."""
    found = store.heads({"batch": head.run_id}, None, None) if head.kind in _GROUPS else []
    return [each for each in found if each.owner == head.owner]


# A server's records. They are erased with their runs, since a session quotes its run's request and
# result, a webhook quotes the result, and an idempotency key has a digest of the request.


def shelf(owner: str | None) -> str:
    """The owner of a tenant's sessions, apart from its runs so that each has its own index."""
    return f"sessions-{digest(owner, 40)}"


def webhooks_alias(run_id: str) -> str:
    return f"webhooks-{run_id}"


def sessions_of(store: Store, owner: str | None) -> list[Head]:
    """A page of them."""
    return store.heads({"owner": shelf(owner)}, None, _PAGE)


def session_of(store: Store, run: Head) -> Head | None:
    """It is made just before its run, so as a rule it is the first that is looked at."""
    for each in _newest_first(store, {"owner": shelf(run.owner)}, run.position, _PAGE):
        if run.run_id in store.text(each, 1) and entry(store, each, 1)["run_id"] == run.run_id:
            return each
    return None


def with_dependants(store: Store, session: Head) -> list[Head]:
    """The session, its run, its webhooks and its key."""
    about = entry(store, session, 1)
    run_id = about["run_id"]
    key = store.head(about["key"]) if about.get("key") else None
    if key and not _last_started(store, key, [run_id]):
        key = None
    hooks = (
        store.heads({"batch": webhooks_alias(run_id)}, None, None) if about["webhook_url"] else []
    )
    return [each for each in (session, store.head(run_id), key, *hooks) if each]


def unnamed_keys(store: Store, owner: str | None) -> list[str]:
    """The ids of the keys of those of an owner's sessions that do not name theirs."""
    sessions = _newest_first(store, {"owner": shelf(owner)}, None, _PAGE)
    abouts = (entry(store, each, 1) for each in sessions)
    run_ids = {about["run_id"] for about in abouts if "key" not in about}
    keys = _newest_first(store, {"status": "key"}, None, _PAGE) if run_ids else ()
    return [key.run_id for key in keys if _last_started(store, key, run_ids)]


def _last_started(store: Store, key: Head, run_ids: Collection[str]) -> bool:
    """After a day, a key may start another session, and is then that one's."""
    return entry(store, key, key.length)["run_id"] in run_ids
