"""An agent: who does a task, with which model and tools."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    TypeAlias,
    Unpack,
    runtime_checkable,
)

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_choice,
    expect_count,
    expect_instance,
    expect_positive,
    expect_text,
    strict_keywords,
    takes_config,
)
from crewai_py._util.frozen import changed
from crewai_py._util.lazy import lists_keywords
from crewai_py.compile import Declaration, compile_agent
from crewai_py.engine.crew import CrewRun, KickoffOptions
from crewai_py.engine.history import NO_PAST, Past
from crewai_py.engine.policies import AgenticLoop, GuardrailLike, HistoryPolicy, Hooks
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.spec import CrewSpec
from crewai_py.errors import ConfigError
from crewai_py.llm.adapters import checked_llm
from crewai_py.llm.base import Prompt, as_messages
from crewai_py.llm.messages import Image, ImageSource, Message
from crewai_py.outputs import CrewOutput, TaskOutput, ToolTrace, Value
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import RunContext
from crewai_py.run.start import RunOptions, run_config
from crewai_py.tools.base import Tool, ToolOptions, as_tools

if TYPE_CHECKING:
    from crewai_py.knowledge.base import Knowledge
    from crewai_py.memory.base import Memory
    from crewai_py.run.hints import Callback, Converted, ModelLike, OutputType, Tools
    from crewai_py.run.limits import Limits, RateLimit
    from crewai_py.run.stream import RunStream
    from crewai_py.tools.source import ToolSource


MemoryLike: TypeAlias = "Memory | bool | None"
KnowledgeLike: TypeAlias = "Knowledge | str | os.PathLike[str]"
KnowledgeSetting: TypeAlias = "KnowledgeLike | Sequence[KnowledgeLike] | None"


class MessageOptions(KickoffOptions, Generic[Value], total=False):
    """The keywords of an agent's kickoff, and of a turn in a conversation."""

    inputs: Mapping[str, Any] | None
    """For the `{names}` in the agent's own texts. The message is never a template."""
    output_type: OutputType[Value]
    """As on a `Task`. The answer of that type is the result's `value`."""
    response_format: OutputType[Value]
    """CrewAI's name for `output_type`."""
    guardrails: Sequence[GuardrailLike[Value]]
    images: Sequence[ImageSource]
    limits: Limits | None


_MESSAGE_KEYWORDS = MessageOptions.__optional_keys__ - RunOptions.__optional_keys__


@lists_keywords
@takes_config
@strict_keywords
@dataclass(eq=False, repr=False)
class Agent(Declaration):
    """A declaration, with no state: any number of tasks, crews and runs may share one."""

    role: str = ""
    """Required, here or in `config`."""
    goal: str = ""
    backstory: str = ""
    _: KW_ONLY
    config: Mapping[str, Any] | None = None
    """Values for the keywords that are left out or None. It is read once, and not kept."""
    llm: Converted[ModelLike | None] = None  # type: ignore[assignment]
    """A name such as "ollama/qwen3", an `LLM`, or any object with `call(messages) -> str`.
    By default the crew's, or else the one that the environment names."""
    tools: Converted[Tools] = ()  # type: ignore[assignment]
    """Tools or plain functions."""
    mcps: Sequence[ToolSource] = ()
    """MCP servers, whose tools join its own. Each run connects and closes by itself."""
    skills: Sequence[str | os.PathLike[str]] = ()
    """Folders in the Agent Skills format, or folders of them. They are read at each kickoff."""
    tool_mode: Literal["auto", "native", "react", "json"] = "auto"
    """How tools are called: "native", "react" (in text), "json" (constrained), or "auto"."""
    memory: MemoryLike = None
    """A `Memory` of its own, or True for a new one. By default the crew's; with False, none."""
    knowledge: KnowledgeSetting = ()
    """Documents that it answers from, besides the crew's: `Knowledge` objects, paths or URLs."""
    max_iter: int = 25
    """Turns for one answer. After them the model is asked for its best answer, with tools off."""
    on_max_iter: Literal["fail", "accept"] = "fail"
    """With "accept", that answer completes the task, with a warning."""
    max_execution_time: float | None = None
    """Seconds for each task or delegated request."""
    max_rpm: int | RateLimit | None = None
    """Model requests a minute, across all runs of this agent."""
    max_tool_output: int = 100_000
    """Characters of one tool result that the model sees at once. It can read the rest back."""
    history: HistoryPolicy | None = None
    """How room is made in a long history, if not by the defaults."""
    allow_delegation: bool = False
    """Whether it may ask the crew's other agents for help."""
    handoffs: Sequence[Agent] = ()
    """Agents to whom it may hand its task, with the whole history."""
    max_handoffs: int = 5
    """In one task that it begins. The agent that has it after so many must answer."""
    reasoning: bool = False
    """Whether it drafts a plan before each task, until it calls the plan ready."""
    max_reasoning_attempts: int = 3
    loop: AgenticLoop | None = None
    system_prompt: str | None = None
    """Replaces the system message. It may use `{role}`, `{goal}`, `{backstory}` and inputs."""
    instructions: str | Callable[[RunContext], Any] | None = None
    """Added to the system message: a text like that, or a function of the `RunContext`."""
    prompts: Prompts | None = None
    hooks: Hooks | Sequence[Hooks] = ()
    """They run after the crew's."""
    step_callback: Callback[ToolTrace | TaskOutput] | None = None
    """Gets each `ToolTrace`, then the accepted `TaskOutput`. It replaces the crew's."""
    verbose: bool = False
    logger: logging.Logger | None = None

    _kind = "agent"

    @property
    def _remote(self) -> Any:
        """For an agent that works elsewhere, an `engine.remote.Remote`."""
        return None

    def __repr__(self) -> str:
        return f"Agent(role={self.role!r})"

    def _validate(self) -> None:
        expect_text(self.role, "Agent(role=)", required=True)
        for name in ("goal", "backstory", "system_prompt"):
            expect_text(getattr(self, name), f"Agent({name}=)")
        for name in ("max_iter", "max_tool_output", "max_reasoning_attempts"):
            expect_count(getattr(self, name), f"Agent({name}=)", least=1)
        expect_count(self.max_handoffs, "Agent(max_handoffs=)")
        ok = isinstance(self.instructions, str | None) or callable(self.instructions)
        expect(ok, "Agent(instructions=)", "a text or a function of the context", self.instructions)
        expect_instance(self.history, HistoryPolicy, "Agent(history=)")
        self.handoffs = as_list(self.handoffs, "Agent(handoffs=)", Agent)
        if self in self.handoffs:
            raise ConfigError(f"{self!r} is among its own handoffs. Take it out.")
        self.skills = as_list(self.skills, "Agent(skills=)")
        expect_choice(self.tool_mode, ("auto", "native", "react", "json"), "Agent(tool_mode=)")
        expect_choice(self.on_max_iter, ("fail", "accept"), "Agent(on_max_iter=)")
        expect_positive(self.max_execution_time, "Agent(max_execution_time=)")
        expect_instance(self.loop, AgenticLoop, "Agent(loop=)")
        expect_instance(self.prompts, Prompts, "Agent(prompts=)")
        expect_instance(self.logger, logging.Logger, "Agent(logger=)")
        expect_callable(self.step_callback, "Agent(step_callback=)")
        self.hooks = as_list(self.hooks, "Agent(hooks=)", Hooks)
        self.tools = as_tools(self.tools, f"The agent {self.role.strip()!r}")
        self.mcps = _as_sources(self.mcps)
        self.max_rpm = checked_rate(self.max_rpm, "Agent(max_rpm=)")
        self.llm = checked_llm(self.llm, "Agent(llm=)")
        self.memory = checked_memory(self.memory, "Agent(memory=)")
        self.knowledge = as_knowledge(self.knowledge, "Agent(knowledge=)")

    def kickoff(
        self, messages: Prompt, **options: Unpack[MessageOptions[Value]]
    ) -> CrewOutput[Value]:
        """Answer a text, or the last of a list of messages, with no task or crew to declare."""
        return run_blocking(self.kickoff_async(messages, **options))

    async def kickoff_async(
        self, messages: Prompt, **options: Unpack[MessageOptions[Value]]
    ) -> CrewOutput[Value]:
        return await prompt_run(self, messages, options).run()

    def kickoff_stream(
        self,
        messages: Prompt,
        *,
        hold: bool | None = None,
        **options: Unpack[MessageOptions[Value]],
    ) -> RunStream[CrewOutput[Value]]:
        """As `Crew.kickoff_stream`."""
        from crewai_py.run.stream import RunStream

        return RunStream(prompt_run(self, messages, options).run, hold)

    def as_tool(self, *, output_type: object = None, **options: Unpack[ToolOptions]) -> Tool:
        """A tool that asks this agent, inside the caller's run, and gives its answer."""
        from crewai_py.engine.subagents import AgentTool

        return AgentTool(self, output_type, **options)

    def _spec_to_answer(self, options: MessageOptions) -> CrewSpec:
        output_type = options.get("output_type", options.get("response_format"))
        limits = checked_limits(options.get("limits"), "Crew(limits=)")
        return compile_agent(self, output_type, options.get("guardrails"), limits)


@runtime_checkable
class Answerer(Protocol):
    """An agent or a crew."""

    def _spec_to_answer(self, options: MessageOptions) -> CrewSpec: ...


def prompt_run(agent: Agent, prompt: Prompt, options: MessageOptions, **place: Any) -> CrewRun:
    """An agent's own kickoff."""
    is_prompt = isinstance(prompt, str | list | tuple)
    expect(is_prompt, "A message", "text or a list of messages", prompt)
    messages = as_messages(prompt)
    if not messages or messages[-1].role != "user" or not messages[-1].content.strip():
        raise ConfigError("There is nothing to answer: the last message must be the user's text.")
    past = NO_PAST
    if len(messages) > 1:
        from crewai_py.engine.past import given_past

        past = given_past(messages[:-1])
    return message_run(agent, past, messages[-1], options, **place)


def message_run(
    who: Answerer, past: Past, message: Message, options: MessageOptions, **place: Any
) -> CrewRun:
    """A run that answers a message: an agent's own kickoff, or one turn of a conversation.

    Its text is the input `message`, so its braces are never filled. `place` may have the `batch`
    and the `part_of` of its `RunConfig`.
    """
    given = options.get("inputs") or {}
    expect(hasattr(given, "keys"), "inputs=", "a dict", given)
    config = run_config({**given, "message": message.content}, options, who, _MESSAGE_KEYWORDS)
    if more := as_list(options.get("images"), "images="):
        message = changed(message, images=[*message.images, *more])
    if message.images:
        message = changed(message, images=[*map(Image.load, message.images)])

    def compile() -> CrewSpec:
        crew = who._spec_to_answer(options)
        text = "" if crew.templates.mentions("message") else message.content
        attached = {"images": message.images, "documents": message.documents}
        return changed(crew, past=past, asked=message, message=text, **attached)

    return CrewRun(compile, changed(config, conversation=past.read_whole, **place))


def _as_sources(given: object) -> list[ToolSource]:
    if not (sources := as_list(given, "Agent(mcps=)")):
        return []
    from crewai_py.tools.source import ToolSource

    for source in sources:
        wanted = "a list of MCPServerStdio(...) or MCPServerHTTP(url=...), from crewai_py.mcp"
        # A URL or a command may hold a key, so only its type is named.
        expect(isinstance(source, ToolSource), "Agent(mcps=)", wanted, type(source))
    return list(dict.fromkeys(sources))


# Keywords that agents and crews share. What they need is loaded only when they are used.


def checked_memory(given: object, where: str) -> MemoryLike:
    """True becomes a `Memory` of its own."""
    if given is None or given is False:
        return given
    from crewai_py.memory.base import Memory

    if isinstance(given, Memory):
        return given
    expect(given is True, where, "True, False or a Memory(store=...)", given)
    return Memory()


def as_knowledge(given: object, where: str) -> list[Knowledge]:
    """Paths and URLs become one `Knowledge` together."""
    if not (items := as_list(given, where)):
        return []
    from crewai_py.knowledge.base import Knowledge

    ready = [item for item in items if isinstance(item, Knowledge)]
    places = [item for item in items if not isinstance(item, Knowledge)]
    for place in places:
        expect(isinstance(place, str | os.PathLike), where, "a Knowledge, a path or a URL", place)
    return [*ready, Knowledge(places)] if places else ready


def checked_rate(given: Any, where: str) -> RateLimit | None:
    """A number becomes a `RateLimit` of its own."""
    if given is None:
        return None
    from crewai_py.run.limits import RateLimit

    if isinstance(given, RateLimit):
        return given
    expect_count(given, where, least=1)
    return RateLimit(given)


def checked_limits(given: Any, where: str) -> Any:
    if given is not None:
        from crewai_py.run.limits import Limits

        expect_instance(given, Limits, where)
    return given
