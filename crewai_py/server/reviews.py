"""The sessions that reviewers may see: any tenant's but their own, once it has needed them.

A session needs them when it asks for a reviewer, or meets trouble whose cause its tenant is not
told. A review's id is that of its session's record, since a `session_id` is unique only to a
tenant.
"""

from __future__ import annotations

import contextlib

from crewai_py._util.json import Json
from crewai_py.errors import JournalError
from crewai_py.journal import records
from crewai_py.journal.decisions import decided_as
from crewai_py.journal.records import entry
from crewai_py.journal.store import Head, Store
from crewai_py.server import approvals, sessions, views
from crewai_py.server.approvals import REVIEWERS_KINDS
from crewai_py.server.ledger import AT_ONCE, Refused

LISTS = {
    "waiting": ("paused", "running"),  # Tasks may run beside one that waits.
    "failed": ("failed",),
    "all": sessions.STATUSES,
}


def listed(
    store: Store, reviewer: str, which: str, before: int | None
) -> list[tuple[int, Json | None]]:
    """The next sessions, newest first: each one's position, and its review if it is in the list."""
    filters = ({"status": f"session {status}"} for status in LISTS[which])
    heads = [head for equal in filters for head in store.heads(equal, before, AT_ONCE)]
    found = []
    for head in sorted(heads, key=lambda head: -head.position)[:AT_ONCE]:
        shown = None
        with contextlib.suppress(JournalError):  # A damaged one must not hide the rest.
            shown = _summary(store, head) if _is_visible(store, head) else None
        wanted = shown and shown["owner"] != reviewer and (which != "waiting" or shown["pending"])
        found.append((head.position, shown if wanted else None))
    return found


def find(store: Store, reviewer: str, id: str) -> Head:
    """By the review's id, or by its run's, which is what a tenant and the log can name."""
    head = store.head(id)
    if head and head.kind in ("crew", "flow"):
        head = records.session_of(store, head)
    if head is None or head.kind != "session":
        raise _no_such_review()
    if entry(store, head, 1)["owner"] == reviewer:
        raise Refused("You started this run, so it is for another reviewer.", status=403)
    if not (_is_visible(store, head) or _has_been_reviewed(store, head)):
        raise _no_such_review()
    return head


def review(store: Store, head: Head) -> Json:
    shown = views.session(store, head, REVIEWERS_KINDS, in_full=True)
    return _as_review(store, head, shown) | approvals.history(store, head, (), in_full=True)


def _is_visible(store: Store, head: Head) -> bool:
    """A dead worker, or one of format 1, may not have noted that the session needs reviewers."""
    if sessions.is_for_reviewers(head):
        return True
    shown = views.progress(store, head, REVIEWERS_KINDS)
    return "stalled" in shown or any(each["can_decide"] for each in shown["pending"])


def _has_been_reviewed(store: Store, head: Head) -> bool:
    decisions = approvals.history(store, head, (), in_full=True)["decisions"]
    return any(decided_as(each) in REVIEWERS_KINDS for each in decisions)


def _summary(store: Store, head: Head) -> Json:
    shown = views.summary(store, head) | views.progress(store, head, REVIEWERS_KINDS)
    return _as_review(store, head, shown)


def _as_review(store: Store, head: Head, shown: Json) -> Json:
    theirs = [each for each in shown["pending"] if each["can_decide"]]
    return {"id": head.run_id, "owner": entry(store, head, 1)["owner"], **shown, "pending": theirs}


def _no_such_review() -> Refused:
    return Refused("There is no such review.", status=404)
