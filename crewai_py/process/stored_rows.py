"""What a journal holds of a batch's rows, from the times that it ran before."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from typing import Any

from crewai_py.errors import ConfigError, RunDiverged, RunNotFound
from crewai_py.journal.base import Journal
from crewai_py.journal.records import RunInfo
from crewai_py.run.launch import stored_inputs
from crewai_py.run.record import digest
from crewai_py.run.step import Step

_PAGE = 500


async def spent_before(journal: Journal, batch: Step) -> AsyncIterator[dict[str, Any]]:
    """Each row's usage and calls, read a page at a time."""
    last = None
    while page := await journal.runs_async(batch=batch.scope.run_id, limit=_PAGE, before=last):
        for last in page:
            calls = {"model_calls": last.model_calls, "tool_calls": last.tool_calls}
            yield dataclasses.asdict(last.token_usage) | calls


async def is_completed(journal: Journal, batch: Step, run_id: str, inputs: object) -> bool:
    """It ends the batch if the row was stored with other inputs."""
    try:
        stored = await journal.run_async(run_id, owner=batch.scope.owner)
    except RunNotFound:
        return False
    if stored.batch == batch.scope.run_id and not _has_inputs(stored, inputs):
        message = (
            f"The row {run_id!r} was stored with other inputs. Give the same rows in the same "
            "order, with new ones last. To run a corrected row, delete its run first."
        )
        raise batch.end_run(RunDiverged(message, field="inputs"))
    return stored.status == "completed"


def _has_inputs(stored: RunInfo, inputs: object) -> bool:
    with contextlib.suppress(ConfigError):  # What cannot be stored is not what was stored.
        if isinstance(inputs, Mapping):
            return digest(stored_inputs(inputs)) == digest(stored.inputs)
    return False
