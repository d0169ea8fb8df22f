"""Calling the nodes of a control plane, and discovering them: directly, or through a model."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Literal, TypedDict, Unpack

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_count,
    expect_positive,
    expect_text,
    strict_keywords,
    suggestion,
)
from crewai_py._util.json import Json
from crewai_py._util.text import excerpt
from crewai_py.agent import Agent
from crewai_py.errors import ConfigError, LimitExceeded
from crewai_py.integrations.agentfield.context import ID, current, lineage
from crewai_py.integrations.agentfield.plane import (
    ENDED,
    FAILED,
    SUCCEEDED,
    TARGET,
    AgentFieldError,
    ControlPlane,
    InDoubt,
    text_in,
    unpacked,
)
from crewai_py.llm.adapters import checked_llm
from crewai_py.llm.base import Prompt
from crewai_py.net.credentials import KeySource
from crewai_py.outputs import CrewOutput, Value
from crewai_py.run.hints import ModelLike, OutputType
from crewai_py.run.limits import Limits
from crewai_py.run.start import RunOptions
from crewai_py.run.twins import blocking_twin
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import Tool
from crewai_py.tools.source import SourceTool, Toolset, ToolSource

_CANCEL_SECONDS = 1.5  # Less than Ctrl-C allows for cleaning up.
_MAX_PAGES = 100
_DETAILS = {
    "format": "json",
    "include_input_schema": "true",
    "include_output_schema": "true",
    "include_descriptions": "true",
    "include_examples": "false",
}


class Filters(TypedDict, total=False):
    """They go to the control plane, which knows `*` in names and tags."""

    agent_ids: str | Sequence[str] | None
    tags: str | Sequence[str] | None
    reasoner: str | None
    skill: str | None
    health_status: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capability:
    """A node's skill or reasoner."""

    target: str
    """For `call`: "node.name"."""
    kind: Literal["reasoner", "skill"]
    description: str = ""
    tags: Sequence[str] = ()
    input_schema: Json = dataclasses.field(default_factory=dict, repr=False)
    output_schema: Json = dataclasses.field(default_factory=dict, repr=False)


@strict_keywords
class AgentFieldClient:
    """Calls skills and reasoners through the control plane. Any number of threads may share one.

    `timeout` is the seconds that a call may take. `llm` is the model of `ai`.
    """

    def __init__(
        self,
        agentfield_server: str | None = None,
        *,
        api_key: KeySource | None = None,
        timeout: float = 600,
        llm: ModelLike | None = None,
        session_id: str | None = None,
        actor_id: str | None = None,
    ) -> None:
        expect_text(agentfield_server, "agentfield_server=")
        expect_positive(timeout or 0, "timeout=")
        for name, value in (("session_id=", session_id), ("actor_id=", actor_id)):
            ok = value is None or (isinstance(value, str) and bool(ID.fullmatch(value)))
            expect(ok, name, "up to 256 ASCII characters", value)
        self._plane = ControlPlane(agentfield_server, api_key, timeout)
        self._llm, self._ids = checked_llm(llm, "llm="), (session_id, actor_id)

    def __repr__(self) -> str:
        return f"AgentFieldClient({self._plane.origin!r})"

    async def call_async(self, target: str, /, **inputs: Any) -> Any:
        """The result of "node.name". Inside a skill or a reasoner, the call is its child."""
        return await _call(self._plane, target, inputs, lineage(*self._ids))

    async def discover_async(self, **filters: Unpack[Filters]) -> list[Capability]:
        """The skills and reasoners that the control plane knows."""
        return await _discover(self._plane, _query_of(filters, "discover"))

    def tools(
        self, *, requires_approval: bool | Collection[str] = False, **filters: Unpack[Filters]
    ) -> ToolSource:
        """Whatever `discover` finds when a run starts, for `Agent(mcps=)` or `ai(tools=)`.

        `requires_approval` is True, or the targets that a person must allow each call to.
        """
        if not isinstance(requires_approval, bool):
            requires_approval = as_list(requires_approval, "tools(requires_approval=)", str)
        query = _query_of(filters, "tools")
        return _Discovered(self._plane, query, self.call_async, requires_approval)

    async def ai_async(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        schema: OutputType[Value] = None,
        tools: str | ToolSource | Sequence[Any] = (),
        max_turns: int = 10,
        max_tool_calls: int = 25,
        **options: Unpack[RunOptions],
    ) -> CrewOutput[Value]:
        """Ask a model. The answer is `raw`, or with a `schema`, `value`; see also `tool_traces`.

        `tools` is "discover", what `tools()` gives, or a list of those and of your own tools.
        """
        expect_text(system, "ai(system=)")
        expect_count(max_turns, "ai(max_turns=)", least=1)
        expect_count(max_tool_calls, "ai(max_tool_calls=)")
        given = [self.tools() if t == "discover" else t for t in as_list(tools, "ai(tools=)")]
        for each in given:
            expect(not isinstance(each, str), "ai(tools=)", '"discover", or tools', each)
        agent = Agent(
            "Assistant",
            llm=self._llm,
            # As an input, so that braces in it stay as they are.
            system_prompt="{system}" if system else None,
            tools=[each for each in given if not isinstance(each, ToolSource)],
            mcps=[each for each in given if isinstance(each, ToolSource)],
            max_iter=max_turns,
        )
        try:
            return await agent.kickoff_async(
                prompt,
                inputs={"system": system} if system else None,
                output_type=schema,
                limits=Limits(tool_calls=max_tool_calls),
                **options,
            )
        except LimitExceeded as error:
            if name := {"max_iter": "max_turns", "tool_calls": "max_tool_calls"}.get(error.limit):
                error.add_note(f"For ai(), that limit is set with {name}=.")
            raise

    call = blocking_twin(call_async)
    discover = blocking_twin(discover_async)
    ai = blocking_twin(ai_async)


# One call: submit it, wait for its end, and cancel it if we stop waiting


async def _call(plane: ControlPlane, target: str, inputs: Json, headers: Mapping[str, str]) -> Any:
    ok = isinstance(target, str) and bool(TARGET.fullmatch(target))
    expect(ok, "call()", 'a target such as "node.name", with one dot', target)
    try:
        body = {"input": to_json(inputs)}
    except InvalidValue as invalid:
        raise ConfigError(f"The input for {target} must be JSON: {invalid}.") from None
    deadline = time.monotonic() + plane.timeout
    execution_id = await _submit(plane, target, body, headers)
    try:
        ending = await _ending(plane, execution_id, deadline - time.monotonic())
    except BaseException as error:
        await _cancel(plane, execution_id)
        if not isinstance(error, AgentFieldError):
            raise
        raise _about(execution_id, InDoubt(f"{target} gave no result. {error}")) from error
    return _result(target, execution_id, ending)


async def _submit(plane: ControlPlane, target: str, body: Json, headers: Mapping[str, str]) -> str:
    try:
        reply = await plane.send("execute", "async", target, body=body, headers=headers, once=True)
        if not (execution_id := text_in(reply, "execution_id")):
            raise plane.invalid_reply("it named no execution_id")
    except AgentFieldError as error:
        failure = (
            AgentFieldError(f"{target} was not called. {error}")
            if error._had_no_effect
            else InDoubt(f"{target} may or may not have been called. {error}")
        )
        failure.status = error.status
        raise failure from error
    return execution_id


async def _ending(plane: ControlPlane, execution_id: str, seconds: float) -> Json:
    status = ""
    async for reply in plane.poll("executions", execution_id, seconds=seconds, longest_pause=2):
        if not (status := text_in(reply, "status").lower()):
            raise plane.invalid_reply("an execution has no status")
        if status in ENDED:
            return reply | {"status": status}
    raise AgentFieldError(
        f"It was still {excerpt(status, 40)!r} after timeout={plane.timeout:g} seconds. If it is "
        "only slow, or waits for a person, raise the timeout."
    )


async def _cancel(plane: ControlPlane, execution_id: str) -> None:
    body = {"reason": "The caller stopped waiting."}
    with contextlib.suppress(AgentFieldError, TimeoutError):
        async with asyncio.timeout(_CANCEL_SECONDS):
            await plane.send("executions", execution_id, "cancel", body=body, tries=1)


def _result(target: str, execution_id: str, ending: Json) -> Any:
    if (status := ending["status"]) in SUCCEEDED:
        return unpacked(ending.get("result"))
    said = text_in(ending, "error", "error_message", "status_reason") or "No reason was given."
    if details := ending.get("error_details"):
        said += f" {json.dumps(details, ensure_ascii=False)}"
    kind = AgentFieldError if status in FAILED else InDoubt
    raise _about(execution_id, kind(f"{target} ended as {status!r}. {excerpt(said, 2000)}"))


def _about(execution_id: str, error: AgentFieldError) -> AgentFieldError:
    error.execution_id = execution_id
    return error


# What other nodes offer, as a list and as an agent's tools


def _query_of(filters: Filters, where: str) -> dict[str, str]:
    query = {}
    for name, value in filters.items():
        if name not in Filters.__annotations__:
            hint = suggestion(name, Filters.__annotations__)
            raise ConfigError(f"{where}() has no keyword {name!r}. {hint}")
        if value is None:
            continue
        values = as_list(value, f"{where}({name}=)", str)
        if not (values and all(values)):  # The control plane would read it as "everything".
            raise ConfigError(f"{where}({name}=) is empty. For no filter, leave it out.")
        query[name] = ",".join(values)
    return query


async def _discover(plane: ControlPlane, query: dict[str, str]) -> list[Capability]:
    found: dict[str, Capability] = {}
    seen = 0
    for _ in range(_MAX_PAGES):
        offset = {"offset": seen} if seen else {}
        page = await plane.send("discovery", "capabilities", query=_DETAILS | query | offset)
        if not isinstance(nodes := page.get("capabilities", ""), list | None):
            raise plane.invalid_reply("it gave no list of capabilities")
        found |= {each.target: each for node in _objects(nodes) for each in _offered_by(node)}
        seen += len(nodes or ())
        if not (nodes and _object(page.get("pagination")).get("has_more")):
            return list(found.values())
    raise AgentFieldError(f"Discovery has over {_MAX_PAGES} pages. Give tags= or agent_ids=.")


def _offered_by(node: Json) -> Iterator[Capability]:
    kind: Literal["reasoner", "skill"]
    for kind in ("skill", "reasoner"):  # Of two with one name, a call reaches the reasoner.
        for entry in _objects(node.get(f"{kind}s")):
            target = f"{text_in(node, 'agent_id')}.{text_in(entry, 'id')}"
            if TARGET.fullmatch(target):  # Nobody could call any other.
                yield Capability(
                    target=target,
                    kind=kind,
                    description=text_in(entry, "description"),
                    tags=[str(tag) for tag in as_list(entry.get("tags"), "tags")],
                    input_schema=_object(entry.get("input_schema")),
                    output_schema=_object(entry.get("output_schema")),
                )


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Json]:
    return [_object(each) for each in value] if isinstance(value, list) else []


@dataclasses.dataclass(eq=False, repr=False)
class _Discovered(ToolSource):
    """Asks the control plane at the start of each run."""

    _plane: ControlPlane
    _query: dict[str, str]
    _call: Callable[..., Awaitable[Any]]
    _approve: bool | Collection[str]
    name = "agentfield"

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[Toolset]:
        found = {each.target: each for each in await _discover(self._plane, self._query)}
        named = () if isinstance(self._approve, bool) else self._approve
        for target in named:
            if target not in found:  # Misspelt, it would let the real one run unapproved.
                raise ConfigError(
                    f"tools(requires_approval=) names {target!r}, which discovery did not find. "
                    + suggestion(target, found)
                )
        if serving := current.get():
            found.pop(serving.target, None)  # A model would hand its own task back to itself.
        catalog = [dataclasses.asdict(each) for each in found.values()]
        warnings = [] if catalog else ["AgentField's discovery found no skill or reasoner to call."]
        yield Toolset(self._rebuilt(catalog), catalog, warnings)

    def _rebuilt(self, catalog: Any) -> Sequence[Tool]:
        return [self._tool(Capability(**each)) for each in catalog]

    def _tool(self, capability: Capability) -> Tool:
        tool, approve = _CapabilityTool(capability, self._call), self._approve
        tool.requires_approval = (
            approve if isinstance(approve, bool) else capability.target in approve
        )
        return tool


class _CapabilityTool(SourceTool):
    def __init__(self, capability: Capability, call: Callable[..., Awaitable[Any]]) -> None:
        self._target, self._call = capability.target, call
        description = capability.description or f"Calls {self._target}."
        super().__init__(self._target.replace(".", "__"), description, capability.input_schema)

    async def run(self, /, **arguments: Any) -> Any:
        return await self._call(self._target, **arguments)
