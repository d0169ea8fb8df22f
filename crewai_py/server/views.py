"""Sessions as their owners and reviewers see them.

`in_full` is for the server's own people: reviewers, and the developer under `insecure_dev`.
"""

from __future__ import annotations

import contextlib
import dataclasses

from crewai_py._util.json import Json
from crewai_py.errors import JournalError
from crewai_py.journal import records
from crewai_py.journal.records import entry, shelf
from crewai_py.journal.store import Head, Store
from crewai_py.observe.report.sources import STOPS
from crewai_py.outputs import CrewOutput, RunOutput, Usage
from crewai_py.schema import InvalidValue, to_json
from crewai_py.server import approvals, sessions
from crewai_py.server.approvals import Kinds
from crewai_py.server.frames import as_json, timestamp
from crewai_py.server.ledger import Refused
from crewai_py.serving.targets import TargetResult


def session(store: Store, head: Head, kinds: Kinds, in_full: bool) -> Json:
    request = entry(store, head, 2)["request"]
    shown = summary(store, head) | progress(store, head, kinds)
    shown |= request if "inputs" in request else {"inputs": {}, "definition": request}
    if in_full and (cause := sessions.cause_of(store, head)):
        shown["cause"] = cause
    if not sessions.has_ended(head):
        return shown
    last = entry(store, head, head.outcome)["frame"]
    if "error" in last:
        shown |= {"error": last["error"], "partial": _partial(store, shown["run_id"])}
    return {**shown, **last["payload"]}


def page(store: Store, owner: str | None, status: str, cursor: str, limit: int) -> Json:
    """The cursor is the page's first record: a position would tell how busy other tenants are."""
    equal = {"owner": shelf(owner)} | ({"status": f"session {status}"} if status else {})
    first = store.head(cursor) if cursor else None
    if cursor and not (first and first.owner == equal["owner"]):
        raise Refused("before is no page's next, or its session was erased. Start without it.")
    heads = store.heads(equal, first.position + 1 if first else None, limit + 1)
    shown = [summary(store, head) for head in heads[:limit] if _is_latest(store, head)]
    return {"sessions": shown, "next": heads[limit].run_id if heads[limit:] else None}


def summary(store: Store, head: Head) -> Json:
    about = entry(store, head, 1)
    shown = {name: about[name] for name in ("session_id", "run_id", "crew", "title")}
    shown |= {"status": sessions.status_of(head), "started_at": timestamp(head.created_at)}
    if sessions.has_ended(head):
        shown["finished_at"] = timestamp(head.updated_at)
    return shown


def progress(store: Store, head: Head, kinds: Kinds) -> Json:
    requests = approvals.open_requests(store, head)
    waiting = [approvals.shown_to(kinds, as_json(each)) for each in requests]
    # A session is paused only while there is something to decide.
    goes_on = head.status == sessions.PAUSED and not waiting
    shown = {"status": "running" if goes_on else sessions.status_of(head), "pending": waiting}
    return shown | ({"stalled": reason} if (reason := sessions.stall_reason(store, head)) else {})


def _is_latest(store: Store, head: Head) -> bool:
    """Of the uses of its id."""
    newest = store.heads({"batch": head.batch or ""}, None, 1)
    return [each.run_id for each in newest] == [head.run_id]


# What a run has come to


def result(answer: TargetResult) -> Json:
    assert answer.output
    return {"result": answer.text, "output": _details(answer.output) | {"value": answer.value}}


def _details(output: RunOutput) -> Json:
    shown: Json = {"usage": _usage(output.token_usage), "warnings": output.warnings}
    shown |= {"facts": [], "tasks": []}
    with contextlib.suppress(InvalidValue):
        shown["facts"] = to_json(output.facts)
    for task in output.tasks_output if isinstance(output, CrewOutput) else ():
        shown["tasks"].append({k: getattr(task, k) for k in ("name", "agent", "status", "raw")})
    return shown


def _partial(store: Store, run_id: str) -> Json:
    """Of a run that did not complete. As in a result, the tasks of nested crews are left out."""
    usage, entries = Usage(), []
    with contextlib.suppress(JournalError):  # A damaged run must not hide why its session ended.
        if run := store.head(run_id):
            usage, entries = records.describe(store, run).token_usage, records.entries(store, run)
    endings = {each.step: each.data for each in entries if each.data.get("kind") == "task"}
    as_begun = dict.fromkeys(each.step for each in entries if each.step.count("/") == 1)
    tasks = [_task(endings[step]) for step in as_begun if step in endings]
    return {"tasks": tasks, "usage": _usage(usage)}


def _task(ending: Json) -> Json:
    shown = {"name": ending["name"], "agent": ending.get("agent", ""), "raw": ""}
    if ending["type"] == "failed":
        was_stopped = ending["error"].partition(":")[0] in STOPS
        return shown | {"status": "stopped" if was_stopped else "failed"}
    status = ending["value"]["status"]
    return shown | {
        "status": status,
        "raw": ending["value"]["raw"] if status == "completed" else "",
    }


def _usage(usage: Usage) -> Json:
    return dataclasses.asdict(usage) | {"total_tokens": usage.total_tokens}
