"""Keeps queued evidence in the run's journal, so that a resume sends what a killed process held.

One entry holds the event, and another says that Core has it. A kill between the delivery and that
entry sends the event again, which its idempotency key makes harmless.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import weakref

from crewai_py.errors import CrewError
from crewai_py.integrations.loopgrid.evidence import Evidence
from crewai_py.run.node import Node
from crewai_py.run.record import Record

_QUEUED, _DELIVERED = "loopgrid_queued", "loopgrid_delivered"


class Queued:
    """An event in the queue. It must not keep its run in memory, so it refers to it weakly."""

    def __init__(self, evidence: Evidence, step: Node) -> None:
        self.evidence = evidence
        self._run = weakref.ref(next(each for each in step.lineage() if not each.key))

    def note_queued(self) -> None:
        if record := _open_record(self._run()):
            fields = [self.evidence.decision_id, self.evidence.type, self.evidence.body.decode()]
            record.writer.append({"type": _QUEUED, "id": self._id(), "evidence": fields})

    async def note_delivered(self) -> None:
        if record := _open_record(self._run()):
            with contextlib.suppress(CrewError):  # The run has just ended.
                entry = {"type": _DELIVERED, "id": self._id()}
                await asyncio.wrap_future(record.writer.append(entry))

    def _id(self) -> str:
        return hashlib.sha256(self.evidence.body).hexdigest()[:16]


def left_by_a_kill(run: Node) -> list[Evidence]:
    """A kickoff that came to an end went on delivering afterwards, and reported its own losses."""
    waiting: dict[str, Evidence] = {}
    for entry in record.writer.entries if (record := _open_record(run)) else ():
        match entry:
            case {"type": "status"}:
                waiting.clear()
            case {"id": id, "evidence": [decision_id, type, body]} if entry["type"] == _QUEUED:
                waiting[id] = Evidence(decision_id, type, body.encode())
            case {"id": id} if entry["type"] == _DELIVERED:
                waiting.pop(id, None)
    return list(waiting.values())


def _open_record(run: Node | None) -> Record | None:
    """The run's journal, while this process may add to it."""
    record = run.scope.record if run and run.duration is None else None
    return record if record and not (record.for_tests or record.writer.read_only) else None
