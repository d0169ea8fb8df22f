"""Reads a run from its result or from a journal, into one tree of spans for the report."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
import sysconfig
import traceback
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from crewai_py._util.frozen import fields_of
from crewai_py._util.json import Json
from crewai_py.engine.loop import TURN_SERIALIZER, Turn
from crewai_py.errors import ConfigError, RunDiverged, RunPaused, message_of
from crewai_py.flow.outputs import FlowOutput
from crewai_py.journal.base import Journal
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.journal.records import RunInfo
from crewai_py.llm.messages import ToolCall
from crewai_py.outputs import AgentUsage, CrewOutput, Fact, RunOutput, Span, ToolTrace, Usage
from crewai_py.run.replay import load_findings, reading
from crewai_py.run.resume import RAW_IN_LISTING

TROUBLE = ("failed", "refused", "rejected", "unusable", "in doubt")
STOPS = ("SiblingFailed", "RunCancelled", "CancelledError")
"""The errors of a step that was cut short through no fault of its own."""

_GROUPING_KINDS = (
    "call",
    "delegation",
    "handoff",
    "plan",
    "assignment",
    "connect",
    "kickoff",
    "flow",
    "batch",
)
_UNNAMED_BY_KEY = ("kickoff", "flow", "batch", "llm_call", "compaction")
_MAX_FRAMES, _MAX_MEMBERS = 8, 20
_LIBRARY = f"{Path(__file__).parents[2]}{os.sep}"
_USAGE = [each.name for each in dataclasses.fields(Usage)]
_ABOUT_PROMPTS = (
    "A journal keeps what was new in each prompt. The earlier answers, tool results and recalls "
    "that a model also saw are at their own steps."
)
_UNUSABLE = {
    "empty": "The reply held no answer and no tool call.",
    "unreadable": "The reply's tool call could not be read.",
    "bad_call": "The server threw away a malformed tool call.",
    "cut_off": "The reply was cut off at the model's max_tokens.",
    "max_tokens": "The answer was cut off at the model's max_tokens.",
    "max_iter": "The agent was made to answer before it had finished.",
}


@dataclass
class ReportedRun:
    id: str
    root: Span
    notes: list[str] = field(default_factory=list)
    """What the source cannot show."""


# From a result


def read_result(source: object) -> ReportedRun:
    """`source` is a run's result, or the error that ended it."""
    error = source if isinstance(source, BaseException) else None
    output = getattr(error, "partial", None) if error else source
    history: Span | None = getattr(output, "_history", None)
    if history and isinstance(output, RunOutput):
        run = ReportedRun(output.run_id, _copied(history))
        _add_results(run.root, output)
    elif error:
        run = ReportedRun(getattr(error, "run_id", None) or "", Span("kickoff"))
        run.notes.append("This error carries no steps: it came from outside a run, or a batch.")
    else:
        raise ConfigError(
            "RunReport takes a kickoff's result, the error that it raised, or a journal and a run "
            f"id; this {type(source).__name__} holds no run. For a flow, pass flow.output. For a "
            "batch, pass a row's output or error."
        )
    if error:
        _add_error(run.root, error)
    if any(span.replayed for span in run.root.walk()):
        run.notes.append(
            "Some steps were restored from the journal, and their calls are not in this result. "
            f"RunReport(journal, {run.id!r}) shows them."
        )
    return run


def _copied(original: Span) -> Span:
    """The report edits its spans, and the result's own must stay as they are for the next one."""
    span = copy.copy(original)
    span.content, span.duration = original.content | original.details, original.elapsed()
    span.children = [_copied(child) for child in original.children]
    if span.replayed:
        span.start = None
    if (result := original.details.get("result")) is not None:
        _take_value(span, _as_stored(result))
    return span


def _as_stored(result: Any) -> Any:
    """A step's result in the form that a journal has, so that both sources are read in one way."""
    if isinstance(result, Turn):
        result = TURN_SERIALIZER.store(result)
    elif dataclasses.is_dataclass(result):
        result = fields_of(result)
    return {"answer": result} if isinstance(result, str) else result


def _add_results(root: Span, output: RunOutput) -> None:
    """What a flow's steps returned, and the answers of tasks that a journal restored."""
    ends: dict[str, deque[tuple[object, Exception | None]]] = defaultdict(deque)
    if isinstance(output, CrewOutput):
        for task in output.tasks_output:
            ends[task.name].append((task.raw or None, task.error))
    elif isinstance(output, FlowOutput):
        for step in output.steps:
            ends[step.name].append((step.result, step.error))
    for span in root.walk():
        is_own = span.kind in ("task", "step") and span.key.rpartition("/")[0] == root.key
        if is_own and ends[span.name]:
            result, error = ends[span.name].popleft()
            span.content.setdefault("answer", result)
            if error:
                span.content.setdefault("error", message_of(error))
                span.content |= origin_of(error)
    root.content.setdefault("answer", output.raw if root.status == "completed" else "")


def _add_error(root: Span, error: BaseException) -> None:
    root.status = "paused" if isinstance(error, RunPaused) else "failed"
    root.error = type(error).__name__
    root.content |= {"error": message_of(error), **origin_of(error)}
    if isinstance(error, RunDiverged):  # Its step was refused before it could begin.
        for span in root.walk():
            if span.key == error.step:
                span.status, span.error = "failed", root.error
                span.content["error"] = message_of(error)


def origin_of(error: BaseException) -> dict[str, str]:
    """A group, as from a `TaskGroup`, says in its own message only how many errors it has."""
    members = itertools.islice(_members(error), _MAX_MEMBERS)
    listed = "\n".join(f"{type(each).__name__}: {each}" for each in members)
    return {"raised at": _frames(error), "members": listed}


def _members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _members(each) if isinstance(each, BaseExceptionGroup) else [each]


def _frames(error: BaseException) -> str:
    """Where in the user's code it began. No source line is shown, since one may hold a key."""
    chain = [next(_members(error), error)]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    frames = [(f.f_code, line) for f, line in traceback.walk_tb(chain[-1].__traceback__)]
    # The frames above the library's first one only called the kickoff.
    ours = (n for n, (code, _) in enumerate(frames) if code.co_filename.startswith(_LIBRARY))
    below = frames[next(ours, 0) :]
    lines = [f"{c.co_filename}:{n} in {c.co_name}" for c, n in below if _is_users(c.co_filename)]
    return "\n".join(lines[-_MAX_FRAMES:])


def _is_users(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not (is_standard or file.startswith(_LIBRARY))


# From a journal


def read_journal(journal: Journal, run_id: str, owner: str | None) -> ReportedRun:
    """An entry is written when a step ends, and its key names every step above it.

    Steps that only hold others, such as a delegation, have no entry unless they fail: their times
    are those of their children. The clock is the run's working time, so a pause takes no room.
    """
    info = journal.run(run_id, owner=owner)
    entries = [entry.data for entry in journal.entries(run_id, owner=owner)]
    tree = _JournalTree(_root(info, entries))
    for entry, now in zip(entries, _clock(entries), strict=True):
        with reading(entry):
            tree.add(entry, now)
    _fill_in(tree.root, info.status)
    tree.root.content["answer"] = _whole_answer(tree.root, info.raw)
    run = ReportedRun(run_id, tree.root)
    if info.model_calls:
        run.notes.append(_ABOUT_PROMPTS)
    if info.kind in ("batch", "conversation"):
        run.notes.append(f"Its parts are runs of their own: see journal.runs(batch={run_id!r}).")
    if source := entries[0].get("forked_from"):
        run.notes.append(f"This is a fork of the run {source!r}, which has the restored steps.")
    return run


def _root(info: RunInfo, entries: Sequence[Json]) -> Span:
    root = Span("kickoff" if info.kind == "crew" else info.kind, info.name)
    root.status = info.status
    root.start, root.duration = 0.0, max(entry.get("active", 0.0) for entry in entries)
    inputs = {name: value for name, value in info.inputs.items() if name != "$paths"}
    root.content = {"inputs": inputs, "time": info.created_at}
    if info.status == "failed":
        _set_error(root, info.error)
    if info.kind == "conversation":  # It has no steps, and its usage is that of all its turns.
        root.found.append(AgentUsage("All turns", info.token_usage))
    return root


def _clock(entries: Sequence[Json]) -> list[float]:
    """An entry with no working time was stored together with the next one that has it."""
    times, active, at = [], 0.0, 0.0
    for entry in reversed(entries):
        if "active" in entry:
            active, at = entry["active"], entry["time"]
        times.append(max(0.0, active - max(0.0, at - entry["time"])))
    return times[::-1]


def _whole_answer(root: Span, start: str) -> str:
    """A run's last entry has only the start of a long answer, and its last task has it all."""
    if len(start) < RAW_IN_LISTING:
        return start
    answers = (span.content.get("answer") for span in reversed(root.children))
    return next((a for a in answers if isinstance(a, str) and a.startswith(start)), f"{start}…")


class _JournalTree:
    def __init__(self, root: Span) -> None:
        self.root = root
        self._spans = {"": root}
        self._asking: dict[str, Span] = {}
        self._seen: set[object] = set()

    def add(self, entry: Json, now: float) -> None:
        key = entry.get("step", "")
        match entry:
            case {"type": "given"}:
                self._span(key).start = self._span(key).start or now
            case {"type": "intent"}:
                span = self._begin_attempt(entry)
                span.start, span.content["arguments"] = now, entry.get("arguments")
            case {"type": "withdrawn"}:
                self._span(key).status = "skipped"
            case {"type": "remark", "found": found}:
                self._add_findings(self._span(key), found, own=True)
            case {"type": "pending", "pending": fields}:
                span = self._asking[fields["id"]] = self._begin_attempt({"step": fields["step"]})
                span.status, span.content["request"] = "paused", Pending(**fields)
            case {"type": "decision", "id": id, "decision": fields} if id in self._asking:
                self._asking[id].status = "completed"
                _take_value(self._asking[id], vars(Decision(**fields)))
            case {"type": "failed", "error": error}:
                span = self._end_span(entry, now, "failed")
                span.content["prompt"] = entry.get("prompt", ())
                _set_error(span, error)
            case {"type": "finished", "value": value}:
                span = self._end_span(entry, now, entry.get("ending", "completed"))
                span.error, span.replayed = entry.get("error", ""), "inherited" in entry
                if "raised" in entry:
                    span.content["error"] = value[1]
                else:
                    _take_value(span, value)
                self._add_findings(span, entry.get("found", ()), own=span.replayed)

    def _span(self, key: str) -> Span:
        if key not in self._spans:
            above, _, last = key.rpartition("/")
            kind, _, name = last.rpartition("#")[0].partition(":")
            name = "" if kind in _UNNAMED_BY_KEY else unquote(name)
            self._spans[key] = Span(kind, name, key)
            self._span(above).children.append(self._spans[key])
        return self._spans[key]

    def _span_and_parents(self, key: str) -> Iterator[Span]:
        while key:
            yield self._span(key)
            key = key.rpartition("/")[0]

    def _begin_attempt(self, entry: Json) -> Span:
        """Work at or below a step that has failed is a new attempt at it."""
        span = self._span(entry["step"])
        only_noted = entry.get("ending") == "failed" and span.status == "failed"
        for each in self._span_and_parents(span.key):
            if each.status == "failed" and not only_noted:
                failure = f"{each.error}: {each.content.pop('error', '')}"
                each.content.setdefault("earlier", []).append(failure)
                each.status = each.error = ""
        span.name, span.agent = entry.get("name", span.name), entry.get("agent", span.agent)
        return span

    def _end_span(self, entry: Json, now: float, status: str) -> Span:
        span = self._begin_attempt(entry)
        span.status, span.attrs = status, entry.get("attrs", {})
        span.duration = entry.get("duration", now - (span.start or now))
        span.start = None if "inherited" in entry else max(0.0, now - span.duration)
        if "model_calls" in (spent := entry.get("spent", {})):
            usage = Usage(**{name: spent[name] for name in _USAGE if name in spent})
            span.found.append(AgentUsage(span.agent, usage))
        return span

    def _add_findings(self, span: Span, stored: Sequence[Json], own: bool) -> None:
        """A finished step repeats what its children found, and a resume repeats its remarks."""
        for item in load_findings(stored):
            if isinstance(item, Fact | str):
                if (span.key, item) not in self._seen and (own or item not in self._seen):
                    span.found.append(item)
                self._seen |= {item, (span.key, item)}
            elif own:
                span.found.append(item)


def _set_error(span: Span, stored: str) -> None:
    span.error, _, span.content["error"] = stored.partition(": ")


def _fill_in(span: Span, run_status: str) -> None:
    """Fill in the status and the times that no entry gives."""
    for child in span.children:
        went_on = span.status in ("completed", "failed") or child is not span.children[-1]
        child.status = child.status or _implied_status(child, went_on, run_status)
        if child.status == "paused" and run_status in ("completed", "cancelled"):
            child.status = "stopped"
        _fill_in(child, run_status)
    timed = intervals_of([span, *span.children])
    if timed and span.key:
        span.start = min(start for start, _ in timed)
        span.duration = max(end for _, end in timed) - span.start


def _implied_status(span: Span, went_on: bool, run_status: str) -> str:
    if span.kind == "tool":
        return "running" if run_status == "running" else "in doubt"
    if any(each.status == "paused" for each in span.walk()):
        return "paused"
    if span.kind in _GROUPING_KINDS and went_on:
        return "completed"
    if not span.children and run_status in ("completed", "failed", "paused"):
        return "skipped"
    return run_status if run_status in ("running", "paused") else "stopped"


# For both


def _take_value(span: Span, value: Any) -> None:
    """Add a step's result, as a journal stores it, to what the span already holds."""
    new: dict[str, Any] = {}
    match span.kind, value:
        case "llm_call", dict():
            # A result has the reply as it came, and a journal only what was made of it.
            new["text"] = span.content.get("text") or value.get("answer", value.get("said"))
            new["tool_calls"] = [ToolCall(**call) for call in value.get("calls", ())]
            new["prompt"] = value.get("prompt")
            if reason := value.get("ask_again") or value.get("unfinished"):
                span.status, new["error"] = "unusable", _UNUSABLE.get(reason, reason)
        case "tool", {"text": text, "failed": True}:
            span.status, span.content["error"] = "failed", text
        case "tool", {"text": text}:
            new["output"] = text
        case "task", {"raw": raw}:
            new = {"answer": raw, "error": value.get("error", ("", ""))[1]}
        case "step", dict():
            new = {
                "answer": _unpacked(value.get("result")),
                "error": value.get("error", "").partition(": ")[2],
            }
        case "check", {"passed": False}:
            span.status, new["error"] = "rejected", value.get("feedback")
        case "check", dict():
            new["replacement"] = value.get("replacement")
        case "decision", dict():
            new["decision"] = decision = Decision(**value)
            span.status = "approved" if decision.approve else "denied"
        case _:
            new["output"] = _output_in(span.kind, value)
    span.content |= {name: held for name, held in new.items() if held not in (None, "")}


def _output_in(kind: str, value: Any) -> Any:
    match kind, value:
        case "files", list():
            return [each["name"] for each in value]
        case "compaction", dict():
            return value.get("summary")
        case "recall", {"text": text}:
            return text
    return value


def _unpacked(value: Any) -> Any:
    """A flow's stored value, less the tags that keep its types."""
    match value:
        case {"$": "record", "value": {"raw": raw, "token_usage": _}}:  # A crew's result.
            return raw
        case {"$": _, "value": inner}:
            return _unpacked(inner)
        case dict():
            return {name: _unpacked(item) for name, item in value.items()}
    return [*map(_unpacked, value)] if isinstance(value, list) else value


def tidy(span: Span) -> None:
    """Leave out the steps that only the engine cares about, and keep what they found."""
    if span.status == "failed" and span.error in STOPS:
        span.status = "stopped"
    shown: list[Span] = []
    found = list(span.found)
    for child in span.children:
        child.agent = child.agent or span.agent
        tidy(child)
        if child.kind == "call":
            _as_tool(child)
        elif child.kind == "task" and not child.status:
            child.status = "skipped"
        if child.kind in ("wave", "call", "state", "turn", "setback") or not child.status:
            shown += child.children
            found += [item for item in child.found if not isinstance(item, ToolTrace)]
        else:
            shown.append(child)
    span.children, span.found = shown, found


def _as_tool(call: Span) -> None:
    """A call that was refused, cached or handed to a coworker has no tool's step to show it."""
    trace = next((item for item in call.found if isinstance(item, ToolTrace)), None)
    if trace is None:
        return
    if trace.step:
        for child in call.children:  # One that the journal restored lacks them.
            if child.kind == "tool":
                child.content.setdefault("arguments", trace.arguments)
        return
    call.kind, call.name = "tool", trace.tool
    if trace.failed:
        call.status = "refused"
        call.content = {"arguments": trace.arguments, "error": trace.output}
    else:
        call.status = "cached" if trace.cached else "completed"
        call.content = {"arguments": trace.arguments, "output": trace.output}
    call.found = [item for item in call.found if not isinstance(item, ToolTrace)]
    if timed := intervals_of(call.children):
        call.start, call.duration = timed[0][0], timed[-1][1] - timed[0][0]


def cause_of(root: Span) -> list[Span]:
    """The steps from the top down to the one where the run ended. Empty if it ended in none."""

    def is_cause(span: Span) -> bool:
        if root.status == "failed":
            return span.status == "failed" and span.content.get("error") == root.content["error"]
        return span.status in ("paused", "stopped", "in doubt", "running")

    def search(span: Span) -> list[Span]:
        for child in reversed(span.children) if root.status == "failed" else span.children:
            if below := search(child):
                return [child, *below]
            if is_cause(child):
                return [child]
        return []

    return [] if root.status == "completed" else search(root)


def intervals_of(spans: Iterable[Span]) -> list[tuple[float, float]]:
    """The start and end of each that has a time. A restored step has none."""
    return [(span.start, span.start + span.duration) for span in spans if span.start is not None]
