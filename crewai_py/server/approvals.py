"""What a session waits for, who may see and decide it, and what has been decided.

A flow's question is the tenant's to answer, unless it asks for a yes or no. Every other request is
a reviewer's, and the tenant's too only if the app says `ask_caller=True`.
"""

from __future__ import annotations

from collections.abc import Collection

from crewai_py._util.json import Json
from crewai_py.errors import ConfigError
from crewai_py.journal import records
from crewai_py.journal.decisions import EXPIRY, Decision, Pending, decided_as
from crewai_py.journal.records import entry
from crewai_py.journal.store import Head, Store
from crewai_py.server import sessions
from crewai_py.server.frames import as_json, is_rejection, timestamp
from crewai_py.server.ledger import Refused, add

Kinds = Collection[str]
"""The kinds of request that someone may decide."""

REVIEWERS_KINDS = ("approval", "review", "in_doubt")

_OUTLINE = ("id", "kind", "tool", "task", "agent", "expires_at")
_FOR_A_REVIEWER = (
    "This request is for a reviewer to decide, not for whoever started the run. The server "
    "names its reviewers in reviewers=, or lets tenants decide with ask_caller=True."
)
_FOR_THE_TENANT = "This question is for whoever started the run."


def tenants_kinds(ask_caller: bool) -> Kinds:
    return ("question", *REVIEWERS_KINDS) if ask_caller else ("question",)


def open_requests(store: Store, head: Head) -> list[Pending]:
    if sessions.has_ended(head):
        return []
    return [
        each for run in _current_runs(store, head) for each in records.open_requests(store, run)
    ]


def shown_to(kinds: Kinds, request: Json) -> Json:
    """A draft or a call that nobody has approved is shown only to those who may decide on it."""
    if decided_as(request) in kinds:
        return request | {"can_decide": True}
    return {name: request[name] for name in _OUTLINE if name in request} | {"can_decide": False}


def history(store: Store, head: Head, kinds: Kinds, in_full: bool) -> Json:
    """What people have decided and guardrails rejected. It reads the whole of the session's runs.

    A guardrail's feedback often quotes the answer that it has stopped, so it needs `in_full`.
    """
    decisions, rejections = [], []
    for run in sessions.runs_of(store, head):
        for each in records.entries(store, run):
            match each.data:
                case {"type": "decision", "id": id} if asked := store.request(run, id)[0]:
                    request = as_json(records.pending_at(store, run, asked))
                    decision = records.decision_at(store, run, each.number)
                    if in_full or decided_as(request) in kinds:
                        shown = request | {"decision": as_json(decision)}
                    else:
                        shown = _outline(request, decision)
                    decisions.append(shown | {"time": timestamp(each.data["time"])})
                case {"type": "finished", "kind": "check", "name": name, "attrs": attrs}:
                    if is_rejection(name, attrs):
                        rejections.append(_rejection(each.data, in_full))
    warnings = {"warnings": sessions.warnings_of(store, head)} if in_full else {}
    return {"decisions": decisions, "rejections": rejections, **warnings}


def _outline(request: Json, decision: Decision) -> Json:
    """For a tenant who could not decide. Feedback on a draft or a question may give that away."""
    verdict = {"approve": decision.approve, "by": decision.by}
    if decision.feedback and ("tool" in request or decision.by == EXPIRY):
        verdict["feedback"] = decision.feedback
    return {name: request[name] for name in _OUTLINE if name in request} | {"decision": verdict}


def _rejection(check: Json, in_full: bool) -> Json:
    shown = {"guardrail": check["name"], "task": check.get("task", "")}
    feedback = {"feedback": check["value"]["feedback"]} if in_full else {}
    return shown | feedback | {"time": timestamp(check["time"])}


def decide(store: Store, head: Head, kinds: Kinds, id: str, decision: Decision) -> tuple[str, Json]:
    """Store the decision in the run that asked. Gives the session's record and its first entry."""
    for run in sessions.runs_of(store, head):
        asked, decided = store.request(run, id)
        if not asked:
            continue
        request = records.pending_at(store, run, asked)
        if (kind := decided_as(vars(request))) not in kinds:
            raise Refused(_FOR_THE_TENANT if kind == "question" else _FOR_A_REVIEWER, status=403)
        if sessions.has_ended(head) and not decided:
            break
        try:
            records.decide(store, run, id, decision)
        except ConfigError as error:
            late = decided or records.has_expired(request)
            raise Refused(str(error), status=409 if late else 400) from None
        return head.run_id, entry(store, head, 1)
    if sessions.has_ended(head):
        raise Refused(
            f"The session is {sessions.status_of(head)}, and has no such request.", status=404
        )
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


def _current_runs(store: Store, head: Head) -> list[Head]:
    """A step or a tool may start a run with an id of its own, which then holds its requests."""
    if head.status == sessions.RUNNING and sessions.has_inner_requests(head):
        return sessions.runs_of(store, head)  # No pause has listed the latest ones yet.
    ids = [each["run_id"] for each in (entry(store, head, 1), *_last_waited_for(store, head))]
    return [run for id in dict.fromkeys(ids) if (run := store.head(id))]


def _last_waited_for(store: Store, head: Head) -> list[Json]:
    payload = entry(store, head, head.outcome)["frame"]["payload"] if head.outcome else {}
    return list(payload.get("pending", ()))
