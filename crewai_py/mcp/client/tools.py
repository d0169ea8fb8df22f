"""A server's tools: which of them an agent gets, how they are approved, and calling one."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias

from crewai_py._util.checks import as_list, expect, expect_flag, suggestion
from crewai_py._util.json import Json
from crewai_py.errors import ConfigError, ToolError
from crewai_py.mcp.client.session import Session
from crewai_py.mcp.client.transport import MCPError, ProgressHandler
from crewai_py.mcp.protocol import MCPResult, header_marks, read_result
from crewai_py.run.calling import enclosing_step, is_async
from crewai_py.schema import validate
from crewai_py.tools.base import ToolContext, ToolResult
from crewai_py.tools.source import SourceTool, standard_schema

Definition: TypeAlias = Json
"""A tool as its server lists it."""
ToolFilter: TypeAlias = Collection[str] | Callable[[Definition], bool] | None
ApprovalRules: TypeAlias = bool | Collection[str] | Mapping[str, bool | Callable[..., Any]]
ProgressReport = tuple[float, float | None, str]
"""The progress, the total and a message."""
Reporter: TypeAlias = Callable[[ProgressReport], Awaitable[None]]
CallTool: TypeAlias = Callable[[Definition, Json, Reporter], Awaitable[MCPResult]]

# So that a flood of reports costs little, those beyond this are dropped.
_REPORTS_AT_ONCE, _REPORTS_PER_SECOND = 100, 20


class ToolPolicy:
    """What the user has said about a server's tools."""

    def __init__(self, where: str, keep: ToolFilter, approval: ApprovalRules, trust: bool) -> None:
        expect_flag(trust, f"{where}(trust_hints=)")
        wanted = "a list of names, or a plain function"
        expect(not is_async(keep), f"{where}(tool_filter=)", wanted, keep)
        self._trust = trust
        self._keep, self._only = None, None
        if callable(keep):
            self._keep = keep
        elif keep is not None:
            self._only = as_list(keep, f"{where}(tool_filter=)", str)
        self._approve_all = approval is True
        self._rules = _rules(approval, f"{where}(requires_approval=)")

    def check_names(self, server: str, names: Collection[str]) -> None:
        """A misspelt name would leave a tool out, or let it run unapproved."""
        for keyword, given in ("tool_filter", self._only or ()), ("requires_approval", self._rules):
            for name in given:
                if name not in names:
                    raise ConfigError(
                        f"The {keyword}= of the MCP server {server!r} names {name!r}, but the "
                        f"server has no such tool. {suggestion(name, names)}"
                    )

    def admits(self, definition: Definition) -> bool:
        if self._keep:
            return bool(self._keep(copy.deepcopy(definition)))
        return self._only is None or definition["name"] in self._only

    def tool(self, definition: Definition, call: CallTool) -> RemoteTool:
        tool, hints = RemoteTool(definition, call), definition.get("annotations")
        if self._trust and isinstance(hints, dict):
            tool.parallel = hints.get("readOnlyHint") is True
            tool.idempotent = tool.parallel or hints.get("idempotentHint") is True
        tool.requires_approval = self._rules.get(tool.name, self._approve_all)
        return tool


def _rules(given: ApprovalRules, where: str) -> dict[str, bool | Callable[..., Any]]:
    wanted = "True, a list of tools' names, or a dict from a name to a rule"
    expect(not callable(given), where, wanted, given)
    if isinstance(given, bool):
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(as_list(given, where, str), True)
    for rule in given.values():
        ok = isinstance(rule, bool) or callable(rule)
        expect(ok, where, "True or a function as a rule", rule)
    return dict(given)


class RemoteTool(SourceTool):
    def __init__(self, definition: Definition, call: CallTool) -> None:
        description = str(definition.get("description") or definition.get("title") or "")
        super().__init__(definition["name"], description, definition["inputSchema"])
        self._definition, self._call = definition, call

    async def run(self, /, **arguments: Any) -> ToolResult:
        # Not a `ToolContext` parameter, whose name one of the server's own could have.
        if step := enclosing_step.get():
            step.attrs["mcp_method"] = "tools/call"

        async def report(heard: ProgressReport) -> None:
            if step:
                ToolContext(_step=step).progress(*heard)

        result = await self._call(self._definition, arguments, report)
        return ToolResult(result.text, images=result.images)


async def list_definitions(session: Session) -> tuple[list[Definition], list[str]]:
    """The tools that can be called, and a warning for each of the others."""
    found: dict[str, Definition] = {}
    warnings = []
    for listed in await session.listing("tools/list", "tools"):
        name = listed.get("name")
        definition = session.secrets.hide_in_result(listed) | {"name": name}
        definition.pop("icons", None)  # They can be large, and would go into the journal.
        definition["inputSchema"] = definition.get("inputSchema") or {}
        if defect := _defect(definition, found):
            warnings.append(
                f"The tool {name!r} of the MCP server {session.name!r} was left out: {defect}."
            )
        else:
            found[definition["name"]] = definition
    session.definitions = found
    return list(found.values()), warnings


def _defect(definition: Definition, earlier: Collection[str]) -> str:
    if not (isinstance(definition["name"], str) and definition["name"].strip()):
        return "it has no name"
    if definition["name"] in earlier:
        return "another has the same name"
    if not isinstance(definition["inputSchema"], dict):
        return "its inputSchema is not an object"
    try:
        header_marks(definition["inputSchema"])
    except ValueError as error:
        return str(error)
    return ""


async def call_remote_tool(
    session: Session, definition: Definition, arguments: Json, report: Reporter
) -> MCPResult:
    name, secrets = definition["name"], session.secrets
    params, marks = {"name": name, "arguments": arguments}, header_marks(definition["inputSchema"])
    answer = await _with_progress(
        lambda on_progress: session.request("tools/call", params, marks, on_progress),
        lambda heard: report((heard[0], heard[1], secrets.hide_in_result(heard[2]))),
    )
    result = read_result(secrets.hide_in_result(answer))
    result = dataclasses.replace(result, text=secrets.hide_in_result(result.text))  # Of a blob.
    if answer.get("isError"):
        raise ToolError(secrets.hide_in_error(result.text) or f"The tool {name!r} failed.")
    if problems := _schema_problems(result.value, definition.get("outputSchema")):
        raise MCPError(
            secrets.hide_in_error(
                f"The tool {name!r} has run, but its result does not fit its own schema "
                f"({problems[0]}). It returned: {result.text}"
            )
        )
    return result


def _schema_problems(value: Any, schema: Any) -> Sequence[str]:
    if value is None or not isinstance(schema, dict):
        return []
    try:
        return validate(value, standard_schema(schema))
    except ConfigError:
        return []  # We cannot read the schema, which is not the result's fault.


async def _with_progress(
    work: Callable[[ProgressHandler], Coroutine[Any, Any, Json]], report: Reporter
) -> Json:
    """Brings progress reports from the connection's loop to the caller's.

    Every report is made before the result is returned. One that raises cancels the work.
    """
    loop, began, count = asyncio.get_running_loop(), time.monotonic(), 0
    reports: asyncio.Queue[ProgressReport | None] = asyncio.Queue()

    def on_notification(params: Json) -> None:
        nonlocal count
        progress, total = params.get("progress"), params.get("total")
        allowed = _REPORTS_AT_ONCE + _REPORTS_PER_SECOND * (time.monotonic() - began)
        if isinstance(progress, int | float) and count < allowed:
            count += 1
            total = total if isinstance(total, int | float) else None
            heard = progress, total, str(params.get("message") or "")
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(reports.put_nowait, heard)

    def end(task: asyncio.Task[Json]) -> None:
        if not task.cancelled():
            task.exception()  # Nobody may ask for it.
        reports.put_nowait(None)

    working = asyncio.create_task(work(on_notification))
    working.add_done_callback(end)
    try:
        while heard := await reports.get():
            await report(heard)
    finally:
        working.cancel()
    return working.result()
