"""What a paused session waits for, and the decisions that let it go on."""

from __future__ import annotations

from crewai_py.errors import ConfigError
from crewai_py.journal import reading, writing
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.journal.store import Head, Store
from crewai_py.server import sessions
from crewai_py.server.frames import timestamp
from crewai_py.server.ledger import Json, Refused, add, entry


def open_requests(store: Store, head: Head) -> list[Pending]:
    return [each for run in _runs_of(store, head) for each in reading.open_requests(store, run)]


def decide(
    store: Store, owner: str | None, session_id: str, id: str, decision: Decision
) -> tuple[str, Json]:
    """Store the decision in the run that asked. Gives the session's record and its first entry."""
    head = sessions.find(store, owner, session_id)
    for run in _runs_of(store, head):
        asked, decided = store.request(run, id)
        if asked:
            late = decided or reading.has_expired(reading.pending_at(store, run, asked))
            try:
                writing.decide(store, run, id, decision)
            except ConfigError as error:
                raise Refused(str(error), status=409 if late else 400) from None
            return head.run_id, entry(store, head, 1)
    raise Refused("The session has no such request.", status=404)


def wake(store: Store, id: str) -> bool:
    """Have a paused session wait for a worker, if its run can go on."""
    if (head := store.head(id)) is None or not can_go_on(store, head):
        return False
    head.status = sessions.RUNNING
    add(store, head)
    return True


def can_go_on(store: Store, head: Head) -> bool:
    """Whether a request has been decided or has expired, here or through the journal itself."""
    if head.status != sessions.PAUSED:
        return False
    run = store.head(entry(store, head, 1)["run_id"])
    if run is None or run.status != "paused":
        return True
    return not all(_is_open(store, each) for each in _last_waited_for(store, head))


def _is_open(store: Store, request: Json) -> bool:
    run = store.head(request["run_id"])
    asked, decided = store.request(run, request["id"]) if run else (0, 0)
    expired = "expires_at" in request and request["expires_at"] < timestamp()
    return bool(asked) and not (decided or expired)


def _runs_of(store: Store, head: Head) -> list[Head]:
    """A step or a tool may start a run with an id of its own, which then holds its requests."""
    ids = [each["run_id"] for each in (entry(store, head, 1), *_last_waited_for(store, head))]
    return [run for id in dict.fromkeys(ids) if (run := store.head(id))]


def _last_waited_for(store: Store, head: Head) -> list[Json]:
    payload = entry(store, head, head.outcome)["frame"]["payload"] if head.outcome else {}
    return list(payload.get("pending", ()))
