"""An agent's tools in one task. Every call that a model makes gets exactly one result here."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json, as_json
from crewai_py._util.text import render
from crewai_py.engine.parsers import example_input, read_arguments
from crewai_py.engine.spec import AgentSpec
from crewai_py.engine.tool_call import Outcome, after_hooks, call_tool, needs_approval
from crewai_py.errors import ConfigError, CrewError, RunPaused, ToolError
from crewai_py.llm.base import estimate_tokens
from crewai_py.llm.messages import ToolCall, ToolSpec
from crewai_py.outputs import ToolTrace
from crewai_py.run.calling import RunContext, call_back, call_validators, name_of, notify
from crewai_py.run.step import PLAIN, Step
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import Arguments, Tool, loose_name, portable_name

MAX_PARALLEL_CALLS = 16
MAX_PROBLEMS_TOLD = 10
_STUCK_REPEATS = 3


class Toolbox:
    def __init__(self, agent: AgentSpec, tools: Sequence[Tool], cache: ToolCache) -> None:
        self._agent, self._cache = agent, cache
        self._by_name: dict[str, Tool] = {}
        self.specs: list[ToolSpec] = []
        """Of those that are enabled."""
        self.has_tools = self.has_conditions = self.was_used = False
        self.repeats = RepeatDetector()
        self.add(*tools)

    def add(self, *tools: Tool) -> None:
        """A tool that it has under the same name stays."""
        for tool in tools:
            spec = tool.spec
            if self._by_name.setdefault(spec.name, tool) is tool and tool.enabled is True:
                self.specs = [*self.specs, spec]  # Earlier requests hold the old list.
            self.has_tools = True
            self.has_conditions |= callable(tool.enabled)
        vars(self).pop("tokens", None)

    @functools.cached_property
    def tokens(self) -> int:
        """An estimate of what they add to a prompt."""
        specs = [tool.spec for tool in self._by_name.values()]
        return sum(estimate_tokens(f"{x.name} {x.description} {x.parameters}") for x in specs)

    async def check_conditions(self, step: Step) -> None:
        tools = self._by_name.values()
        self.specs = [tool.spec for tool in tools if await _is_enabled(tool, step)]

    def offered(self) -> list[ToolSpec]:
        """All but those whose last call is in doubt."""
        in_doubt = self._cache.in_doubt
        return [spec for spec in self.specs if self._by_name[spec.name].name not in in_doubt]

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def keeps_results_of(self, name: str) -> bool:
        return name in self._by_name and self._by_name[name]._keeps_result

    def may_have_effects(self, name: str) -> bool:
        return (tool := self._find(name)) is not None and not tool._only_reads()

    async def run(
        self, parent: Step, calls: Sequence[ToolCall], is_replayed: bool
    ) -> list[tuple[ToolCall, Outcome]]:
        """Each call, tidied for the history, with its outcome. Neighbours overlap if they may."""
        groups = _overlapping([(call, self._find(call.name)) for call in calls])
        # A wave holds a pause back, so that the later calls can ask for their approvals too.
        may_ask_ahead = len(groups) > 1 and parent.context.can_pause and _any_approval(groups[1:])
        turn = parent.child("wave") if may_ask_ahead else parent
        results: list[tuple[ToolCall, Outcome]] = []
        for at, group in enumerate(groups):
            wave = turn.wave(len(group))
            jobs = [
                functools.partial(self._answer, _call_step(wave, *each, is_replayed), *each)
                for each in group
            ]
            try:
                if len(jobs) == 1:
                    answered = [await jobs[0]()]
                else:
                    from crewai_py.run.waves import side_by_side

                    answered = await side_by_side(wave, jobs, MAX_PARALLEL_CALLS)
            except RunPaused as pause:
                if turn is parent:
                    raise
                for each in itertools.chain(*groups[at + 1 :]):
                    await self._ask_ahead(_call_step(turn, *each, is_replayed), *each)
                turn.check()
                raise turn.pause(pause) from None
            if changes := [(x.trace.tool, x.outcome.state) for x in answered if x.outcome.state]:
                from crewai_py.engine.tool_state import merged

                for step in {turn, parent}:
                    step.update(state=merged(step.context.state, changes))
            for one in answered:
                results.append(await self._conclude(one))
        return results

    def _find(self, name: str) -> Tool | None:
        if tool := self._by_name.get(name):
            return tool
        pairs = self._by_name.items()
        loose = {loose_name(each): tool for shown, tool in pairs for each in (tool.name, shown)}
        from crewai_py.engine.markup import readings_of_name

        return next(filter(None, map(loose.get, map(loose_name, readings_of_name(name)))), None)

    async def _answer(self, step: Step, call: ToolCall, tool: Tool | None) -> _Answered:
        """`step` holds the call's place, and has no gate of its own."""
        try:
            if tool is None or tool.name in self._cache.in_doubt:
                raise ToolError(self._unavailable(call.name, tool))
            if tool.enabled is not True and not await _may_be_called(tool, step):
                raise ToolError(self._unavailable(call.name, None))
            arguments = await self.vet(step, tool, call)
            if step.earlier_call(tool.name).was_refused:
                raise ToolError(render(self._agent.prompts.tool_not_run, name=tool.spec.name))
        except ToolError as refusal:
            # A call that an edit has made invalid is only told so, unless it had been acted on.
            is_idle = not step.earlier_call(step.name).was_acted_on
            step.compare(lambda: {"tool": step.name, "arguments": None}, may_change=is_idle)
            outcome = Outcome(str(refusal), failed=True)
            trace = self._trace(step.name or call.name, call.arguments, outcome)
            step.emit("tool_refused", content={"arguments": call.arguments, "error": outcome.text})
            used = None
        else:
            step.compare(lambda: {"tool": step.name, "arguments": arguments.json})
            outcome, trace = await self._perform(step, used := tool, arguments)
        if trace.step:  # The tool ran, so it has an entry of its own.
            step.span.found.append(trace)
        else:
            await step.withdraw_approval()
            step.remark(trace)
        # Servers refuse a history with arguments that are not an object, or with an odd name.
        shown = trace.arguments if isinstance(trace.arguments, dict) else {}
        name = tool.spec.name if tool else portable_name(call.name or "unknown")
        return _Answered(step, used, ToolCall(name, shown, call.id), outcome, trace)

    async def _ask_ahead(self, step: Step, call: ToolCall, tool: Tool | None) -> None:
        """Ask now for an approval that the call will need once the run goes on.

        The calls before it may change what its hooks and rules say, so those are asked again then.
        """
        from crewai_py.engine.approval import ask_ahead

        if not (tool and tool.requires_approval) or tool.name in self._cache.in_doubt:
            return
        preview = step.child("call")
        # A rule may fail for want of what an earlier call will make. Then it waits for its turn.
        with contextlib.suppress(CrewError):
            if tool.enabled is True or await _may_be_called(tool, preview):
                arguments = await self.vet(preview, tool, call)
                if await needs_approval(preview, tool, arguments):
                    await ask_ahead(step, preview, tool, arguments)

    def _unavailable(self, name: str, withheld: Tool | None) -> str:
        prompts = self._agent.prompts
        if withheld:
            return render(prompts.tool_in_doubt, name=withheld.spec.name)
        choices = ", ".join(spec.name for spec in self.offered()) or "none"
        return render(prompts.tool_unknown, name=repr(name[:100]), choices=choices)

    async def vet(self, step: Step, tool: Tool, call: ToolCall) -> Arguments:
        """The arguments, valid and past the hooks; or `ToolError`."""
        read = functools.partial(self._read, tool, call.arguments)
        arguments = await call_validators(step, read) if tool._signature.has_types else read()
        for hooks in self._agent.hooks:
            if hook := hooks.before_tool:
                shown = ToolCall(tool.name, copy.deepcopy(arguments.json), call.id)
                ask = functools.partial(self._ask_hook, hook, shown)
                verdict = await step.child("hook", name_of(hook)).run(ask, PLAIN)
                if isinstance(verdict, str):
                    raise ToolError(verdict)
                arguments = self._read(tool, verdict)
        return arguments

    def _read(self, tool: Tool, given: Any) -> Arguments:
        spec = tool.spec
        try:
            return tool._signature.read(read_arguments(given, spec))
        except InvalidValue as invalid:
            values = {"problems": listed(invalid.problems), "example": example_input(spec)}
            told = render(self._agent.prompts.tool_arguments, name=spec.name, **values)
            raise ToolError(told) from None

    async def _ask_hook(self, hook: Any, call: ToolCall, step: Step) -> Json | str:
        """The arguments to go on with, or why not to."""
        try:
            verdict = await call_back(step, "hook", hook, call)
        except ToolError as refusal:
            return str(refusal)
        if verdict is False:
            return render(self._agent.prompts.tool_blocked, name=call.name)
        if verdict is None or verdict is True or isinstance(verdict, dict):
            return dict(to_json(verdict if isinstance(verdict, dict) else call.arguments))
        raise ConfigError(
            f"The hook {name_of(hook)} returned a {type(verdict).__name__}. Return None, False or "
            "a dict of arguments, or raise ToolError to tell the model why not."
        )

    async def _perform(
        self, call: Step, tool: Tool, arguments: Arguments
    ) -> tuple[Outcome, ToolTrace]:
        self.was_used = True
        if isinstance(tool, EngineTool):
            outcome = await tool.perform(call, self._agent, arguments.json)
            outcome = await after_hooks(call, self._agent, tool, arguments.json, outcome)
            outcome = changed(outcome, delegated=True)
            return outcome, self._trace(tool.name, arguments.json, outcome)
        if cached := self._cache.recall(tool, arguments.json):
            call.emit("tool_cached", content={"arguments": arguments.json, "output": cached.text})
            return cached, self._trace(tool.name, arguments.json, cached, cached=True)
        outcome, arguments, step = await call_tool(call, self._agent, tool, arguments)
        ran = {"step": step.key, "duration": step.span.duration} if step else {}
        return outcome, self._trace(tool.name, arguments.json, outcome, **ran)

    def _trace(self, name: str, arguments: Any, outcome: Outcome, **more: Any) -> ToolTrace:
        more |= {"agent": self._agent.role, "delegated": outcome.delegated}
        return ToolTrace(name, arguments, outcome.text, outcome.failed, **more)

    async def _conclude(self, answered: _Answered) -> tuple[ToolCall, Outcome]:
        """After the wave's barrier, and so in the order of the calls."""
        step, tool, call, outcome, trace = answered
        if isinstance(tool, EngineTool):
            tool.commit(step, outcome)
        elif tool:
            self._cache.remember(tool, trace.arguments, outcome)
        observer = self._agent.step_callback
        if observer and not all(span.replayed for span in (step.span, *step.span.children)):
            await notify(step, observer, trace)
        is_effect = bool(tool and not (outcome.failed or trace.cached or tool._only_reads()))
        if self.repeats.is_repeat(call, outcome.text, is_effect) and not outcome.final:
            text = render(self._agent.prompts.tool_repeated, result=outcome.text)
            outcome = changed(outcome, text=text)
        return call, outcome


_Found = tuple[ToolCall, Tool | None]


class _Answered(NamedTuple):
    step: Step
    tool: Tool | None
    """None if the call was refused."""
    call: ToolCall
    outcome: Outcome
    trace: ToolTrace


def _call_step(parent: Step, call: ToolCall, tool: Tool | None, is_replayed: bool) -> Step:
    step = parent.child("call", tool.name if tool else "", keyed_by="")
    step.span.replayed, step.attrs["call_id"] = is_replayed, call.id
    return step


def _overlapping(calls: Sequence[_Found]) -> list[list[_Found]]:
    """In groups that may run side by side: neighbours whose tools all allow it."""
    groups: list[list[_Found]] = []
    last_allows = False
    for call, tool in calls:
        allows = bool(tool and len(calls) > 1 and tool._may_overlap(call.arguments))
        if not (allows and last_allows):
            groups.append([])
        groups[-1].append((call, tool))
        last_allows = allows
    return groups


def _any_approval(groups: Sequence[Sequence[_Found]]) -> bool:
    return any(tool and tool.requires_approval for group in groups for _, tool in group)


async def _is_enabled(tool: Tool, step: Step) -> bool:
    if not callable(tool.enabled):
        return tool.enabled
    what = f"tool {tool.name!r} cannot be offered: its"
    return bool(await call_back(step, what, tool.enabled, RunContext(step)))


async def _may_be_called(tool: Tool, call: Step) -> bool:
    """What an earlier attempt did about the call stands."""
    ask = functools.partial(_is_enabled, tool)
    return call.earlier_call(tool.name).started_tool or bool(
        await call.child("condition", "enabled").run(ask, PLAIN)
    )


def listed(problems: Sequence[str]) -> str:
    """Problems for a model to read, bounded in size however much was wrong."""
    lines = [f"- {problem[:300]}" for problem in problems[:MAX_PROBLEMS_TOLD]]
    if len(problems) > MAX_PROBLEMS_TOLD:
        lines.append("- and more")
    return "\n".join(lines)


class EngineTool(Tool, abc.ABC):
    """A tool whose work is other steps of the run, and not an effect of its own."""

    @abc.abstractmethod
    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome: ...

    def commit(self, step: Step, outcome: Outcome) -> None:
        """After the barrier of the wave that the call `step` was in, in the order of the calls."""

    @classmethod
    def described_as(cls, description: str) -> Self:
        tool: Self = copy.copy(_prototype(cls))
        tool.description = description
        return tool


@functools.cache
def _prototype(kind: type[EngineTool]) -> Any:
    """Reading a signature is slow, so it is done once and the tool is copied."""
    tool = kind()
    tool._signature  # noqa: B018
    return tool


class RepeatDetector:
    """Notices an agent that makes a call again, with no other effect since, to the same result."""

    def __init__(self) -> None:
        self._results: dict[tuple[str, str], str] = {}
        self._in_a_row = 0
        self._has_recapped = False

    def is_repeat(self, call: ToolCall, result: str, is_effect: bool) -> bool:
        key = call.name, as_json(sorted(call.arguments.items()))
        is_repeat = self._results.get(key) == result
        if is_effect:
            self._results.clear()
        self._results[key] = result
        self._in_a_row = self._in_a_row + 1 if is_repeat else 0
        return is_repeat

    def forget(self) -> None:
        self._results.clear()

    def needs_recap(self, may_use_tools: bool) -> bool:
        """Whether the next turn should be told the calls in prose, to get it out of its loop."""
        if may_use_tools:  # Only once, since an agent that polls is right to repeat itself.
            is_stuck = self._in_a_row >= _STUCK_REPEATS and not self._has_recapped
        else:
            is_stuck = self._in_a_row > 0
        self._has_recapped |= is_stuck
        return is_stuck


_Key = tuple[int, str]


class ToolCache:
    """What a task knows of its tool calls, which its retries and its delegates share.

    Of a cached call, the first result stands.
    """

    def __init__(self, cache_all: bool = False, trunk: ToolCache | None = None) -> None:
        """`trunk` is the one that this is a branch of, with what earlier waves committed."""
        self._cache_all, self._trunk = cache_all, trunk
        self._own: dict[_Key, Outcome] = {}
        self.in_doubt: frozenset[str] = trunk.in_doubt if trunk else frozenset()
        """The names of the tools that are withheld."""

    def recall(self, tool: Tool, arguments: Any) -> Outcome | None:
        return self._find(_key(tool, arguments)) if self._caches(tool) else None

    def remember(self, tool: Tool, arguments: Any, outcome: Outcome) -> None:
        if outcome.in_doubt:
            self.in_doubt |= {tool.name}
        if self._caches(tool) and not outcome.failed and tool._may_cache(arguments, outcome.text):
            self._add(_key(tool, arguments), changed(outcome, state=None))

    def relearn(
        self, traces: Iterable[ToolTrace], roles: Sequence[str], tools: Sequence[Tool]
    ) -> None:
        """From a task that the journal restored whole, so that a resume repeats no cached call."""
        by_name = {tool.name: tool for tool in tools}
        for trace in traces:
            if trace.agent in roles and (tool := by_name.get(trace.tool)):
                outcome = Outcome(trace.output, trace.failed, tool.result_as_answer)
                self.remember(tool, trace.arguments, changed(outcome, delegated=trace.delegated))

    def branch(self) -> ToolCache:
        """For work that runs beside other work: it reads what is here, and adds only its own."""
        return ToolCache(self._cache_all, self)

    def merge(self, branch: ToolCache, *, doubts: bool = True) -> None:
        for key, outcome in branch._own.items():
            self._add(key, outcome)
        if doubts:
            self.in_doubt |= branch.in_doubt

    def _find(self, key: _Key) -> Outcome | None:
        return self._own.get(key) or (self._trunk._find(key) if self._trunk else None)

    def _add(self, key: _Key, outcome: Outcome) -> None:
        if not self._find(key):
            self._own[key] = outcome

    def _caches(self, tool: Tool) -> bool:
        return tool.cache or (self._cache_all and tool._is_cacheable and not tool.requires_approval)


def _key(tool: Tool, arguments: Any) -> _Key:
    return id(tool), json.dumps(arguments, sort_keys=True, default=str)
