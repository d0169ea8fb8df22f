"""The life of a session: an accepted request, the frames of its stream, and how it ended.

    running ──► completed, failed or cancelled
      │  ▲
      ▼  │
     paused ──► cancelled

A running session that no worker holds is waiting for one. If its last entry has a `stall`, it is
held up by the server's own fault, and is tried again when `is_due` says so.

Entry 1 says what the session is, entry 2 is the request, and the rest are frames. `head.outcome`
is the frame that last paused or ended it. Every id is derived from the owner, so no tenant can name
a record of another's. A frame's `cause` is stored beside it, where no stream reads it: it is
for the server's own people, and never for a tenant.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Container
from dataclasses import dataclass

from crewai_py._util.json import Json, digest
from crewai_py.errors import JournalError
from crewai_py.journal import records
from crewai_py.journal.decisions import decided_as
from crewai_py.journal.records import entry, shelf, with_dependants
from crewai_py.journal.store import Head, Store
from crewai_py.observe.report.sources import STOPS
from crewai_py.server import webhooks
from crewai_py.server.frames import frame
from crewai_py.server.ledger import Ledger, Refused, add, create, held, hold, older_than
from crewai_py.serving.runs import cancel_notice

STATUSES = ("running", "paused", "completed", "failed", "cancelled")
RUNNING, PAUSED = "session running", "session paused"
FIRST_FRAME = 3

_KEY_SECONDS = 24 * 3600
_MAX_CRASHES, _SECONDS_AFTER_CRASHES = 10, 600
_ORPHAN_SECONDS = 3
"""How long a worker leaves a session whose crew it lacks to its siblings, before it says so."""
_STALLS = ("ConfigError", "JournalError", "ModelError", "RunDiverged")
_TROUBLE = (
    "task.failed",
    "flow.step.failed",
    "warning",
    "guardrail.rejected",
    "crew.kickoff.stalled",
)
_ELSEWHERE = (
    "A run inside this one waits for a decision in a journal of its own, which this server "
    "cannot reach. Give that run the server's journal, or no run_id."
)
_NO_WORKER = "Its worker has stopped, or cannot write to the journal. It goes on when one can."


@dataclass(frozen=True)
class HeldSession:
    """All that a worker needs to run a session, short of the caller's model keys."""

    id: str
    """Of its record."""
    about: Json
    request: Json
    resumed: bool = False
    stalls: int = 0
    """How many tries in a row have stalled."""


def find(store: Store, owner: str | None, session_id: str) -> Head:
    for found in _uses_of(store, owner, session_id, 1):
        if head := store.head(found.run_id):  # By its id, which is what a transaction guards.
            return head
    raise Refused("There is no such session.", status=404, session_id=session_id)


def status_of(head: Head) -> str:
    return head.status.removeprefix("session ")


def has_ended(head: Head) -> bool:
    return head.status not in (RUNNING, PAUSED)


def runs_of(store: Store, head: Head) -> list[Head]:
    """Its run, and those with ids of their own that it has ever waited for."""
    ids = [entry(store, head, 1)["run_id"]]
    for each in records.entries(store, head)[FIRST_FRAME:]:
        ids += [request["run_id"] for request in _requests_in(each.data["frame"])]
    return [run for id in dict.fromkeys(ids) if (run := store.head(id))]


def _requests_in(frame: Json) -> list[Json]:
    return list(frame.get("payload", {}).get("pending", ()))


def run_error(store: Store, run_id: str) -> str:
    """The class of the error with which the run has failed, if it has."""
    return _run_failure(store, run_id).partition(":")[0]


def _run_failure(store: Store, run_id: str) -> str:
    run = store.head(run_id)
    return str(entry(store, run, run.outcome)["error"]) if run and run.status == "failed" else ""


def cause_of(store: Store, head: Head) -> str:
    """The whole error that has failed or stalled it, if one has."""
    if status_of(head) == "failed":
        stored = entry(store, head, head.outcome).get("cause")
        return stored or _run_failure(store, entry(store, head, 1)["run_id"])
    return entry(store, head, head.length).get("cause", "") if _stall_of(store, head) else ""


def warnings_of(store: Store, head: Head) -> list[Json]:
    """What its run went on from, such as a tool's crash, each with its cause."""
    found = {}
    for each in records.entries(store, head)[FIRST_FRAME:]:
        if (told := each.data["frame"])["type"] == "warning":
            warning = {"text": told["payload"]["text"], "cause": each.data["cause"]}
            found[told["payload"].get("step"), *warning.values()] = warning  # A resume repeats it.
    return list(found.values())


def has_inner_requests(head: Head) -> bool:
    """Whether a run inside it, with an id of its own, has ever asked for a decision."""
    return "inner_requests" in json.loads(head.spent)


def is_for_reviewers(head: Head) -> bool:
    """Whether it has ever asked for a reviewer, or met trouble whose cause a tenant is not told."""
    return status_of(head) == "failed" or "for_reviewers" in json.loads(head.spent)


def _uses_of(store: Store, owner: str | None, session_id: str, limit: int | None) -> list[Head]:
    """An id may be used again once its session has ended. The newest comes first."""
    return store.heads({"batch": _alias(owner, session_id)}, None, limit)


def _alias(owner: str | None, session_id: str) -> str:
    return f"session-{digest([owner, session_id], 40)}"


def _is_cancelled(store: Store, head: Head) -> bool:
    """Whether its run is, as by `journal.cancel`."""
    return records.is_cancelled(store, entry(store, head, 1)["run_id"])


def _stored(frame: Json, **counts: int) -> Json:
    """The head adds up `counts`, so that a list of sessions need not read their entries."""
    if _concerns_reviewers(frame):
        counts["for_reviewers"] = 1
    told = {name: held for name, held in frame.items() if name != "cause"}
    extras = {"cause": frame.get("cause"), "spent": counts}
    return {"type": "frame", "frame": told, **{k: v for k, v in extras.items() if v}}


def _concerns_reviewers(frame: Json) -> bool:
    if frame["type"] in _TROUBLE:
        return frame.get("error") not in STOPS
    return any(decided_as(each) != "question" for each in _requests_in(frame))


# Accepting a request: at most one session for a key, and one at a time for an id


def admit(
    store: Store, about: Json, request: Json, key: str, epoch: int, busy: str
) -> Json | HeldSession:
    """Reserve the key and the session's id together, or neither. For a repeat, gives its answer."""
    owner, fingerprint = about["owner"], digest([about["crew"], request], 32)
    key_id = f"key-{digest([owner, key], 40)}"
    key_head = store.head(key_id) if key else None
    if key_head and (answer := _repeat(store, key_head, fingerprint)):
        return answer
    id = _free_id(store, owner, about["session_id"])
    if busy:
        raise Refused(busy, status=429)
    head = create(store, id, "session", RUNNING, shelf(owner), _alias(owner, about["session_id"]))
    hold(store, head, epoch)
    bodies = [
        {"type": "session", **about, "key": key and key_id},
        {"type": "request", "request": request},
    ]
    add(store, head, *bodies, _stored(frame("crew.kickoff.started", source=about["crew"])))
    if key:
        use = {"type": "key", "session": id, "run_id": about["run_id"], "request": fingerprint}
        add(store, key_head or create(store, key_id, "key", "key"), use)
    return HeldSession(id, about, request)


def _repeat(store: Store, key: Head, fingerprint: str) -> Json | None:
    use = entry(store, key, key.length)
    head = store.head(use["session"]) if time.time() < use["time"] + _KEY_SECONDS else None
    if head is None or (about := entry(store, head, 1))["run_id"] != use["run_id"]:
        return None  # The key has expired, or its session was deleted.
    session_id = about["session_id"]
    if use["request"] != fingerprint:
        message = "This Idempotency-Key was used for another request. Give each its own."
        raise Refused(message, status=422, session_id=session_id)
    if not has_ended(head):
        message = "The request with this Idempotency-Key is still running."
        raise Refused(message, status=409, session_id=session_id)
    message = "This request has been run before."
    replay = {"session_id": session_id, "status": status_of(head), "idempotent_replay": True}
    return {"message": message, **replay}


def _free_id(store: Store, owner: str | None, session_id: str) -> str:
    """Uses are numbered, so that rivals reach for the same record and only one can make it."""
    latest = _uses_of(store, owner, session_id, 1)
    number = int(latest[0].run_id.rpartition("-")[2]) if latest else 1
    while head := store.head(id := f"{_alias(owner, session_id)}-{number}"):
        if not has_ended(head):
            message = "A session with this id is still running."
            raise Refused(message, status=409, session_id=session_id)
        number += 1
    return id


# A worker's steps


def take(store: Store, id: str, epoch: int) -> HeldSession | None:
    """Hold a session that waits for a worker, unless a sibling has been quicker."""
    head = store.head(id)
    if head is None or head.status != RUNNING or store.is_held(head):
        return None
    about, stall = entry(store, head, 1), _stall_of(store, head)
    crashed = {"crashes": int(head.epoch > 0)}
    crashes = json.loads(head.spent).get("crashes", 0) + crashed["crashes"]
    if _is_cancelled(store, head):
        _end(store, head, "cancelled")
    elif reason := _why_not_resumable(store, head, about, is_stalled=bool(stall)):
        _end(store, head, "failed", error=reason)
    elif head.epoch and crashes >= _MAX_CRASHES:  # It may be what kills them.
        until = time.time() + _SECONDS_AFTER_CRASHES * 2 ** (crashes - _MAX_CRASHES)
        reason = f"The run has lost its worker {crashes} times, and will be tried again later."
        _stall(store, head, reason, {"cause": "crashes", "tries": 0, "until": until}, "", **crashed)
    else:
        request = entry(store, head, 2)["request"]
        hold(store, head, epoch)
        add(store, head, _stored(frame("crew.kickoff.resumed"), **crashed))
        return HeldSession(id, about, request, resumed=True, stalls=stall.get("tries", 0))
    return None


def _why_not_resumable(store: Store, head: Head, about: Json, *, is_stalled: bool) -> str:
    if not store.head(about["run_id"]) and _has_progressed(store, head):
        return "The run was deleted from the journal."  # To start over would repeat its tools.
    if about["needs_key"]:
        return (
            "This run was interrupted, as by a restart, and needs the api_key of its request. A "
            "caller's key is never stored: send the request again, with a new Idempotency-Key."
        )
    error = run_error(store, about["run_id"])  # To resume it would be to retry it.
    return f"The run failed with {error}." if error and not (is_stalled or error in _STALLS) else ""


def _has_progressed(store: Store, head: Head) -> bool:
    frames = (entry(store, head, number)["frame"] for number in range(head.length, FIRST_FRAME, -1))
    return any(
        each["type"] not in ("crew.kickoff.resumed", "crew.kickoff.stalled") for each in frames
    )


def note(store: Store, id: str, epoch: int, frames: list[Json]) -> None:
    """With no frames, it only checks that the session is still this worker's."""
    head = held(store, id, epoch)
    if not frames:
        return
    askers = {each["run_id"] for frame in frames for each in _requests_in(frame)}
    is_inner = bool(askers) and askers != {entry(store, head, 1)["run_id"]}
    counts = {"inner_requests": 1} if is_inner else {}
    add(store, head, *map(_stored, frames[:-1]), _stored(frames[-1], **counts))


def leave(store: Store, id: str, epoch: int, frames: list[Json], ending: Json) -> None:
    """Let go of a session. With the status "running", it is for another worker to go on with."""
    head = held(store, id, epoch)
    head.epoch = 0
    add(store, head, *map(_stored, frames))
    if not all(store.head(each["run_id"]) for each in ending.get("pending", ())):
        _end(store, head, "failed", error=_ELSEWHERE)
    elif ending["status"] == "stalled":
        _stall(store, head, ending["reason"], ending["stall"], ending["cause"])
    elif ending["status"] != "running":
        _end(store, head, **ending)


# Sessions that wait for a worker


def is_due(store: Store, head: Head, can_run: Callable[[str], bool], tried: Container[str]) -> bool:
    """Whether this worker should look at a running session.

    `tried` has the sessions that have stalled on this worker. Another may have other code.
    """
    if store.is_held(head):
        return False
    stall = _stall_of(store, head)
    if stall and _is_cancelled(store, head):
        return True
    if not can_run(entry(store, head, 1)["crew"]):
        return not stall and time.time() > head.updated_at + _ORPHAN_SECONDS
    if not stall:
        return True
    is_new_here = stall["cause"] != "crashes" and head.run_id not in tried
    return is_new_here or time.time() >= stall["until"]


def needs_room(store: Store, id: str, journal_failed: bool) -> bool:
    """Whether the journal stopped its last try. It may not have been able to store that."""
    if (head := store.head(id)) is None or _is_cancelled(store, head):
        return False
    is_noted = _stall_of(store, head).get("cause") == "journal"
    return is_noted or (journal_failed and head.epoch > 0)


def stall_reason(store: Store, head: Head) -> str:
    """Why a running session is not being run, if it is not."""
    if head.status != RUNNING or store.is_held(head):
        return ""
    if _stall_of(store, head):
        return str(entry(store, head, head.length)["frame"]["payload"]["stalled"])
    return _NO_WORKER if head.epoch else ""


def note_missing_crew(store: Store, id: str) -> None:
    if (head := store.head(id)) is None or head.status != RUNNING or store.is_held(head):
        return
    if _is_cancelled(store, head):
        _end(store, head, "cancelled")
    elif not _stall_of(store, head):
        name = entry(store, head, 1)["crew"]
        needs = f"the crew named {name!r}" if name else "defined_crews=True"
        reason = f"The run waits for a worker that has {needs}."
        _stall(store, head, reason, {"cause": "crew", "tries": 0, "until": 0})


def _stall(
    store: Store, head: Head, reason: str, stall: Json, cause: str = "", **counts: int
) -> None:
    head.epoch = 0
    told = frame("crew.kickoff.stalled", payload={"stalled": reason}, cause=cause)
    add(store, head, _stored(told, **counts) | {"stall": stall})


def _stall_of(store: Store, head: Head) -> Json:
    """Its `cause`, the `tries` so far, and the time `until` which it rests. Empty if none."""
    return dict(entry(store, head, head.length).get("stall", {}))


# Ending


def cancel(store: Store, owner: str | None, session_id: str) -> tuple[str, Json]:
    """Gives the session's record and its first entry."""
    head = find(store, owner, session_id)
    about = entry(store, head, 1)
    run = store.head(about["run_id"])
    if status_of(head) != "cancelled":
        if has_ended(head) or (run and run.status == "completed"):
            message = "The session has ended, so there is nothing to cancel."
            raise Refused(message, status=409, session_id=session_id)
        records.cancel(store, run or _create_unstarted_run(store, about))
        _end(store, head, "cancelled")
    return head.run_id, about


def _cancel_notice(store: Store, head: Head) -> str:
    """No tool starts in a cancelled run, so this names all that may have acted."""
    try:
        runs = runs_of(store, head)
        return cancel_notice(each for run in runs for each in records.entries(store, run))
    except JournalError:  # A damaged run must still be cancellable.
        return "The run was cancelled. Its tools may have done their work."


def _create_unstarted_run(store: Store, about: Json) -> Head:
    """A run that its worker has yet to create, which would otherwise start after its cancel."""
    header = {"kind": "crew", "name": about["crew"], "owner": about["owner"], "batch": None}
    run = Head(about["run_id"], **header, created_at=time.time())
    store.create(run)
    add(store, run, {"type": "run", **header, "inputs": {}, "nonce": ""})
    return run


def _end(
    store: Store, head: Head, status: str, error: str = "", cause: str = "", **payload: object
) -> None:
    """Or pause. To Gocrewwai's clients, which know two endings, a cancel is a failure."""
    about = entry(store, head, 1)
    event = f"kickoff.{'failed' if status == 'cancelled' else status}"
    payload = {"status": status, **payload}
    error = _cancel_notice(store, head) if status == "cancelled" else error
    if cause and not store.head(about["run_id"]):  # Its id must lead a reviewer to the cause.
        failure = {"type": "status", "status": "failed", "error": cause}
        add(store, _create_unstarted_run(store, about), failure)
    head.status, head.epoch, head.outcome = f"session {status}", 0, head.length + 1
    last = frame(f"crew.{event}", source=about["crew"], payload=payload, error=error)
    add(store, head, _stored(last | {"cause": cause}))
    if about["webhook_url"]:
        told = {"event": event, "session_id": about["session_id"], "status": status}
        if error:
            told["error"] = error
        if "result" in payload:
            told["result"] = payload["result"]
        webhooks.post(store, about, told, head.length)


# Erasing sessions that have ended: on request, or when they are old


def delete(store: Store, owner: str | None, session_id: str) -> None:
    if not has_ended(find(store, owner, session_id)):
        message = "The session has not ended. Cancel it first."
        raise Refused(message, status=409, session_id=session_id)
    uses = _uses_of(store, owner, session_id, None)
    heads = [each for head in uses for each in with_dependants(store, head)]
    if any(store.is_held(each) for each in heads):
        message = "The session's worker has not stopped yet. Try again in a moment."
        raise Refused(message, status=409, session_id=session_id)
    records.erase(store, heads)


async def expire(ledger: Ledger, moment: float) -> None:
    """Erase the sessions and keys that have had no use since `moment`."""
    before = None
    while heads := await ledger.read(older_than, moment, before):
        if stale := [head.run_id for head in heads if _is_stale(head, moment)]:
            await ledger.run("erase", _erase_stale, stale, moment)
        before = heads[-1].position


def _erase_stale(store: Store, ids: list[str], moment: float) -> None:
    heads = [head for id in ids if (head := store.head(id)) and _is_stale(head, moment)]
    groups = [with_dependants(store, head) if head.kind == "session" else [head] for head in heads]
    free = [group for group in groups if not any(store.is_held(each) for each in group)]
    records.erase(store, list({head.run_id: head for group in free for head in group}.values()))


def _is_stale(head: Head, moment: float) -> bool:
    return head.updated_at < moment and head.kind != "webhook" and has_ended(head)
