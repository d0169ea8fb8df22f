"""Starts a new run from a part of an old one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from crewai_py.errors import ConfigError
from crewai_py.journal.base import Journal
from crewai_py.run.launch import Launch, loaded_inputs
from crewai_py.run.record import Body, Record
from crewai_py.run.tape import Tape


def journal_of(launch: Launch) -> Journal:
    if not isinstance(launch.journal, Journal):
        raise ConfigError(
            'Only a recorded run can be forked. Set journal=SQLiteJournal("runs.db").'
        )
    return launch.journal


async def forked(launch: Launch, source: str, choose: Callable[[list[Body]], list[Body]]) -> Launch:
    """`choose` picks, from the source's finished steps in order, those to take over.

    They come without their usage, which the new run did not spend, and without digests, since
    the point of a fork is to change things.
    """
    journal = journal_of(launch)
    if launch.options.get("run_id") == source:
        raise ConfigError("A fork is a new run, and a new run needs a new run_id.")
    entries = await journal.entries_async(source, owner=launch.options.get("owner"))
    old = Record(Tape([entry.data for entry in entries]), None)
    return dataclasses.replace(
        launch,
        inputs={**loaded_inputs(old.header["inputs"]), **launch.inputs},
        options={"owner": old.header["owner"], **launch.options},
        forked_from=source,
        inherited=[_inherited(entry) for entry in choose(list(old.finished.values()))],
    )


def _inherited(entry: Body) -> Body:
    kept = {name: entry[name] for name in entry if name not in ("v", "time", "active", "spent")}
    found = [item for item in entry.get("found", ()) if "usage" not in item]
    return kept | {"found": found, "inherited": True}
