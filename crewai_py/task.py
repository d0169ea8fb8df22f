"""A task: what is to be done, and what its answer must satisfy."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callback,
    expect_count,
    expect_instance,
    expect_text,
    strict_keywords,
    takes_config,
)
from crewai_py._util.lazy import lists_keywords
from crewai_py.agent import Agent
from crewai_py.compile import Declaration
from crewai_py.engine.policies import AgenticLoop, Guardrail, GuardrailLike, as_guardrails
from crewai_py.errors import ConfigError
from crewai_py.llm.messages import ImageSource, InputFiles, named_sources
from crewai_py.outputs import TaskOutput, Value
from crewai_py.schema import Shape
from crewai_py.tools.base import as_tools

if TYPE_CHECKING:
    from crewai_py.run.hints import Converted, InferredCallback, OutputType, P, Q, R, Tools


@lists_keywords
@takes_config
@strict_keywords
@dataclass(eq=False, repr=False)
class Task(Declaration):
    """A declaration, with no state: any number of crews and runs may share one.

    `{names}` in its description, expected output, output file, input files and images are filled
    from the kickoff's inputs.
    """

    description: str = ""
    """Required, here or in `config`."""
    expected_output: str = ""
    agent: Agent | None = None
    """By default the crew's agent at the same position, or its last; or a manager's choice."""
    _: KW_ONLY
    config: Mapping[str, Any] | None = None
    """Values for the keywords that are left out or None. It is read once, and not kept."""
    name: str | None = None
    """Unique in its crew. By default "Task 1", "Task 2" and so on."""
    context: Sequence[Task | str] | None = None
    """The tasks, or their names, whose outputs it sees. By default all that finished before it."""
    tools: Converted[Tools | None] = None  # type: ignore[assignment]
    """They replace the agent's."""
    images: Sequence[ImageSource] = ()
    input_files: InputFiles | None = None
    """Paths or bytes, in a list or a dict by name. They are read when the task begins."""
    async_execution: bool = False
    """Consecutive tasks with this set run side by side."""
    condition: Callable[..., Any] | None = None
    """Gets the last `TaskOutput` that this task sees, or None. A false result skips the task."""
    output_type: Any = None
    """A dataclass, `TypedDict`, pydantic model, other type hint or JSON Schema. Gives `.value`."""
    output_pydantic: Any = None
    """CrewAI's name for `output_type`, as is `output_json`."""
    output_json: Any = None
    max_repairs: int = 2
    """How often an answer that does not match `output_type` is sent back."""
    guardrail: GuardrailLike | None = None
    guardrails: Sequence[GuardrailLike] = ()
    """They run in order, after `guardrail`."""
    guardrail_max_retries: int = 3
    """For each guardrail, and for a person's review."""
    loop: AgenticLoop | None = None
    human_input: bool = False
    """A person approves, edits or sends back the answer, after every other check."""
    output_file: str | os.PathLike[str] | None = None
    """Written as UTF-8 once the answer has passed every check."""
    callback: Callable[..., Any] | None = None
    """Gets the `TaskOutput`, after the file is written."""
    output: TaskOutput | None = field(default=None, init=False)
    """That of the latest run, for scripts. Concurrent runs should read their own results."""

    if TYPE_CHECKING:  # See `InferredCallback`.

        def __init__(
            self,
            description: str = "",
            expected_output: str = "",
            agent: Agent | None = None,
            *,
            config: Mapping[str, Any] | None = None,
            name: str | None = None,
            context: Sequence[Task | str] | None = None,
            tools: Tools | None = None,
            images: Sequence[ImageSource] = (),
            input_files: InputFiles | None = None,
            async_execution: bool = False,
            condition: InferredCallback[TaskOutput, P] | None = None,
            output_type: OutputType[Value] = ...,
            output_pydantic: OutputType[Value] = ...,
            output_json: OutputType[Value] = ...,
            max_repairs: int = 2,
            guardrail: InferredCallback[TaskOutput[Value], Q] | Guardrail | str | None = None,
            guardrails: Sequence[GuardrailLike[Value]] = (),
            guardrail_max_retries: int = 3,
            loop: AgenticLoop | None = None,
            human_input: bool = False,
            output_file: str | os.PathLike[str] | None = None,
            callback: InferredCallback[TaskOutput[Value], R] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        self._typed: tuple[Any, Shape | None] = (None, None)
        super().__post_init__()

    def __repr__(self) -> str:
        return f"Task({self.name or self.description[:40]!r})"

    def _validate(self) -> None:
        expect_text(self.description, "Task(description=)", required=True)
        expect_text(self.expected_output, "Task(expected_output=)")
        expect_text(self.name, "Task(name=)")
        expect_instance(self.agent, Agent, "Task(agent=)")
        expect_instance(self.loop, AgenticLoop, "Task(loop=)")
        expect_callback(self.condition, "Task(condition=)")
        expect_callback(self.callback, "Task(callback=)")
        expect_count(self.max_repairs, "Task(max_repairs=)")
        expect_count(self.guardrail_max_retries, "Task(guardrail_max_retries=)")
        ok = self.output_file is None or isinstance(self.output_file, str | os.PathLike)
        expect(ok, "Task(output_file=)", "a path", self.output_file)
        if self.context is not None:
            self.context = as_list(self.context, "Task(context=)")
            for link in self.context:
                expect(isinstance(link, Task | str), "Task(context=)", "tasks or names", link)
        if self.tools is not None:
            self.tools = as_tools(self.tools, repr(self))
        self.images = as_list(self.images, "Task(images=)")
        named_sources(self.input_files, "Task(input_files=)")
        self.guardrails = as_guardrails(self.guardrails, "Task(guardrails=)")
        as_guardrails(self.guardrail, "Task(guardrail=)")
        self._shape()

    def _shape(self) -> Shape | None:
        given = [self.output_type, self.output_pydantic, self.output_json]
        wanted, *others = [each for each in given if each is not None] or [None]
        if others:
            raise ConfigError(
                "output_type=, output_pydantic= and output_json= mean the same. Give only one."
            )
        if wanted is not self._typed[0]:
            self._typed = (wanted, None if wanted is None else Shape(wanted))
        return self._typed[1]


@strict_keywords
@dataclass(eq=False)
class Stage(Declaration):
    """Tasks that run side by side, after the stage before has finished."""

    name: str
    tasks: Sequence[Task]
    optional: bool = False
    """If one of its tasks fails, the run goes on without it, and the result says so."""

    def _validate(self) -> None:
        expect_text(self.name, "Stage(name=)", required=True)
        self.tasks = as_list(self.tasks, "Stage(tasks=)", Task)
        if not self.tasks:
            raise ConfigError(f"The stage {self.name!r} has no tasks. Give it some, or remove it.")
