"""Ties a conversation's turn to the step of a journalled run that sends it.

A turn in a journal is a run of its own. The step records that run's id before the turn begins, so
when the step runs again it gets the same turn back, and sends no second one.
"""

from __future__ import annotations

import math
import os

from crewai_py.process.turn_log import Turns
from crewai_py.run.effects import parent_of
from crewai_py.run.node import label
from crewai_py.run.places import Arrival
from crewai_py.run.record import Body, Record, digest
from crewai_py.run.step import PLAIN_EFFECT, Step
from crewai_py.run.threads import running_step


async def run_id_for(asked: Body, turns: Turns, name: str, speaker: str | None) -> str:
    """`speaker` tells this conversation from those of other people."""
    last = turns.unfinished() or turns.failed()
    is_sent_again = last is not None and asked.items() <= last.items()
    run_id = last["run_id"] if last and is_sent_again else os.urandom(12).hex()
    host = running_step()
    if not (host and (record := host.scope.record) and record.journal):
        return str(run_id)
    request = label("turn", digest([speaker, asked]))
    step = host.guest("turn", Arrival(name, request, "", speaker or host.scope.owner))
    if not record.header.get("ties_turns") and step.key not in record.finished:
        run_id = _sent_untied(asked, turns, host, record) or run_id
    return str(await step.keep(PLAIN_EFFECT, run_id))


def _sent_untied(asked: Body, turns: Turns, host: Step, record: Record) -> str | None:
    """The first release tied no turn to its step, so there only the time shows which it sent."""
    step = next((each for each in host.lineage() if each.kind == "step"), None)
    if step is None or record.header["kind"] != "flow":
        return None
    began, tied = record.header["time"], set()
    for key, entry in record.finished.items():
        if entry["kind"] == "turn":
            tied.add(entry["value"])
        elif entry["kind"] == "step" and parent_of(key) == parent_of(step.key):
            is_earlier = entry["attrs"]["wave"] < step.attrs["wave"]
            began = max(began, entry["time"]) if is_earlier else began
    endings = [each["time"] for each in record.writer.entries if each["type"] == "status"]
    was_killed = record.status_before["status"] == "interrupted"
    ended = math.inf if was_killed else max(endings)
    for turn in turns.asked():
        is_same = asked.items() <= turn.items() and turn["run_id"] not in tied
        if is_same and began <= turn.get("time", -math.inf) <= ended:
            return str(turn["run_id"])
    return None
