"""What an app serves: an agent, a crew or a flow, with the inputs that a caller may choose.

A caller chooses only the open inputs of an agent or a crew. Of a flow's state it sets only the
fields without which the state cannot be made, and the flow's `caller_inputs`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from crewai_py._util.checks import as_list, expect, expect_flag, suggestion
from crewai_py._util.json import Json
from crewai_py._util.text import excerpt
from crewai_py.agent import Agent
from crewai_py.compile import compile_crew
from crewai_py.crew import Crew
from crewai_py.engine.recall import open_inputs, refuse_chosen_scope
from crewai_py.engine.spec import CrewSpec
from crewai_py.engine.tools import listed
from crewai_py.errors import ConfigError, ToolError
from crewai_py.flow.base import Flow, for_one_run, instance_of
from crewai_py.flow.containers import is_model
from crewai_py.flow.graph import graph_of
from crewai_py.flow.state import made_from
from crewai_py.journal.base import Journal
from crewai_py.outputs import Output, RunOutput
from crewai_py.run.start import Inputs, RunOptions, run_config
from crewai_py.schema import InvalidValue, Shape, to_json
from crewai_py.schema.hints import docstring, fields_of
from crewai_py.schema.shape import shape_of_fields
from crewai_py.schema.values import OPTIONAL, Field
from crewai_py.tools.base import portable_name


class Target(ABC):
    """Something that a remote caller may run: what it takes, and how it is run."""

    kind = "tool"
    name: str
    description: str
    takes: Shape
    gives: Shape | None = None
    idempotent = False
    steps: int | None = None
    """How many tasks a run has, if that is known."""
    may_lack_inputs = False
    """It takes none, but has fields that its author may have meant as inputs."""

    def __init__(self, settings: AppSettings, defaults: object = None) -> None:
        """`defaults` is whatever has a journal and a reviewer of its own."""
        self._settings = settings
        self.options = run_config(settings.inputs, settings.options, defaults).options

    @property
    def journal(self) -> Journal | None:
        journal = self.options.get("journal")
        return journal if isinstance(journal, Journal) else None

    @abstractmethod
    async def run(self, inputs: Inputs, options: RunOptions) -> TargetResult: ...

    @abstractmethod
    def needs_for_a_person(self) -> Iterable[str]:
        """Each reason why a run may need a person, as the start of a sentence."""

    def inputs_from(self, arguments: Json) -> Inputs:
        """Raises a `ToolError` that tells the calling model what to correct."""
        # The journal gives "$paths" a meaning, and a path is trusted where text is not.
        if "$paths" in arguments:
            raise self._wrong(["$paths: this name is reserved"])
        try:
            return self._read(arguments)
        except InvalidValue as invalid:
            raise self._wrong(invalid.problems) from None

    def _read(self, arguments: Json) -> Inputs:
        return {**self.takes.load(arguments), **self._settings.inputs}

    def _wrong(self, problems: list[str]) -> WrongInputs:
        told = f"The tool {self.name} was not run, since its arguments are wrong:"
        wrong = WrongInputs(f"{told}\n{listed(problems)}")
        wrong.problems = problems
        return wrong


@dataclass(frozen=True)
class TargetResult:
    text: str
    value: Any = None
    """As JSON."""
    images: Sequence[str] = ()
    """As URLs."""
    documents: Sequence[Sequence[str]] = ()
    """Each as its data URL and its name."""
    blocks: Sequence[Json] = ()
    """Content that is ready to send, in place of `text` and `images`."""
    failed_parts: Sequence[str] = ()
    """The tasks or steps that a run without `fail_fast` went on without."""
    output: RunOutput | None = None


class WrongInputs(ToolError):
    problems: Sequence[str] = ()


@dataclass(frozen=True)
class AppSettings:
    """What the app has chosen for every run."""

    inputs: Inputs
    options: RunOptions
    has_owners: bool
    ask_caller: bool
    sends_text: bool = False
    """Whether every call has a text, which a flow with no fields then takes as `message`."""


def app_settings(
    inputs: Inputs | None, has_owners: bool, ask_caller: bool, **options: Unpack[RunOptions]
) -> AppSettings:
    expect(isinstance(inputs, Mapping | None), "inputs=", "a dict", inputs)
    expect_flag(ask_caller, "ask_caller=")
    return AppSettings(dict(inputs or {}), options, has_owners, ask_caller)


def target_of(given: Any, settings: AppSettings) -> Target | None:
    """None for anything but an agent, a crew, or a flow or its class."""
    if isinstance(given, Crew):
        return CrewTarget(given, settings)
    if isinstance(given, Agent):
        return _AgentTarget(given, settings)
    if isinstance(given, Flow) or (isinstance(given, type) and issubclass(given, Flow)):
        return FlowTarget(given, settings)
    return None


def written_shape(hint: Any, read: Shape) -> Shape:
    """The shape of a `hint` as it is written, given the one in which it is `read`.

    A pydantic model's aliases, computed fields, exclusions and serializers make the two differ.
    """
    if "pydantic" not in sys.modules:
        return read
    try:
        schema_of = sys.modules["pydantic"].TypeAdapter(hint).json_schema
        written = schema_of(mode="serialization")
        return read if written == schema_of() else Shape(_without_formats(written))
    except Exception:  # It is not a type of pydantic's.
        return read


def _without_formats(schema: Any) -> Any:
    """Pydantic calls a time with no zone a "date-time", which a strict reader refuses."""
    if isinstance(schema, list):
        return [_without_formats(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    is_text = schema.get("type") == "string"
    return {k: _without_formats(v) for k, v in schema.items() if not (is_text and k == "format")}


# Agents and crews


class _SpecTarget(Target):
    def __init__(self, crew: CrewSpec, settings: AppSettings) -> None:
        super().__init__(settings, crew.declared)
        self._spec = crew
        self.name = _tool_name(crew.settings.name)
        names = open_inputs(crew, settings.inputs, "anyone" if settings.has_owners else None)
        self.takes = _object_of({name: {"type": "string"} for name in names})
        self.steps = len(crew.tasks)

    def needs_for_a_person(self) -> Iterable[str]:
        return self._spec.needs_for_a_person()


class CrewTarget(_SpecTarget):
    kind = "crew"

    def __init__(self, crew: Crew, settings: AppSettings) -> None:
        super().__init__(compile_crew(crew), settings)
        self._crew, tasks = crew, self._spec.tasks
        listed = "".join(f"\n- {excerpt(task.description)}" for task in tasks)
        self.description = f"Has a crew of agents do these tasks, and gives the result:{listed}"
        if (shape := tasks[-1].shape) and not tasks[-1].condition:
            last = tasks[-1].declared
            output_type = last.output_type or last.output_pydantic or last.output_json
            self.gives = written_shape(output_type, shape)

    async def run(self, inputs: Inputs, options: RunOptions) -> TargetResult:
        await refuse_chosen_scope(self._spec, self._settings.inputs, inputs, options)
        output = await self._crew.kickoff_async(inputs, **options)
        failed = [each.name for each in output.tasks_output if each.status == "failed"]
        return TargetResult(output.raw, to_json(output.value), failed_parts=failed, output=output)


class _AgentTarget(_SpecTarget):
    kind = "agent"

    def __init__(self, agent: Agent, settings: AppSettings) -> None:
        super().__init__(agent._spec_to_answer({}), settings)
        self._agent = agent
        goal = f" Its goal: {excerpt(agent.goal)}" if agent.goal else ""
        self.description = f"Asks an agent whose role is {excerpt(agent.role)}.{goal}"
        message = {"type": "string", "description": "The question or request.", "pattern": r"\S"}
        self.takes = _object_of(self.takes.schema["properties"] | {"message": message})

    async def run(self, inputs: Inputs, options: RunOptions) -> TargetResult:
        await refuse_chosen_scope(self._spec, self._settings.inputs, inputs, options)
        output = await self._agent.kickoff_async(inputs["message"], inputs=inputs, **options)
        return TargetResult(output.raw, output=output)


def _tool_name(title: str) -> str:
    """From "Senior Analyst" or "SeniorAnalyst" to "senior_analyst"."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", title.strip()).lower()
    return portable_name(words) if words else ""


def _object_of(properties: dict[str, Any]) -> Shape:
    closed = {"required": list(properties), "additionalProperties": False}
    return Shape({"type": "object", "properties": properties, **closed})


# Flows


class FlowTarget(Target):
    kind = "flow"

    def __init__(self, given: Flow[Any] | type[Flow[Any]], settings: AppSettings) -> None:
        self._given, flow = given, instance_of(given)
        super().__init__(settings, flow._settings)
        self._graph = graph_of(type(flow))
        title = flow._settings.name or self._graph.name
        self.name = _tool_name(title)
        self.description = docstring(type(flow)) or f"Runs the flow {title}."
        with flow._holder.one_run() as self._template:
            fields = list(_fields_of(self._template))
        is_bare = not fields and _takes_any_key(self._template)
        names, served = {each.name for each in fields}, _served_names(self._template)
        given_by_app = {served.get(name, name): value for name, value in settings.inputs.items()}
        named = _named_inputs(flow, self._template, fields)
        self._fixed = {k: v for k, v in given_by_app.items() if is_bare or k in names}
        if is_bare and settings.sends_text and flow.caller_inputs is None:
            named = [Field("message", str, OPTIONAL)]
        public = [each for each in fields if _is_public(each) and each.name not in given_by_app]
        inputs = {each.name: each for each in public if _is_required(each)}
        inputs |= {each.name: each for each in named if each.name not in given_by_app}
        self.may_lack_inputs = bool(public) and not inputs and flow.caller_inputs is None
        # By its schema alone, so that inputs stay JSON, which the state then reads.
        self.takes = Shape(shape_of_fields(list(inputs.values())).schema)

    async def run(self, inputs: Inputs, options: RunOptions) -> TargetResult:
        flow = for_one_run(self._given, self._template)
        value = await flow.kickoff_async(inputs, **options)
        assert flow.output
        data = None
        with contextlib.suppress(InvalidValue):  # A flow may return any object.
            data = to_json(value.value if isinstance(value, Output) else value)
        return TargetResult(
            flow.output.raw, data, failed_parts=list(flow.output.errors), output=flow.output
        )

    def _read(self, arguments: Json) -> Inputs:
        inputs = {**self.takes.load(arguments), **self._fixed}
        try:
            made_from(self._template, inputs)  # The state's own validators may still refuse.
        except ConfigError as error:
            raise self._wrong([str(error.__cause__ or error)]) from None
        return inputs

    def needs_for_a_person(self) -> Iterable[str]:
        asking = (step for step in self._graph.steps.values() if step.asks)
        return [f"The step {step.name!r} of {self._graph.name} asks a person" for step in asking]


def _named_inputs(flow: Flow[Any], template: Any, fields: list[Field]) -> list[Field]:
    where = f"{type(flow).__name__}.caller_inputs"
    known, served = {each.name: each for each in fields}, _served_names(template)
    named = []
    for name in as_list(flow.caller_inputs, where, str):
        field = known.get(served.get(name, name))
        if field is None and not _takes_any_key(template):
            hint = suggestion(name, known)
            raise ConfigError(f"{where} names {name!r}, which is not in the state. {hint}")
        field = field or Field(name, Any, OPTIONAL)
        if not _is_public(field):
            raise ConfigError(f"{where} names {name!r}, which is private or cannot be JSON.")
        named.append(field)
    return named


def _served_names(template: Any) -> dict[str, str]:
    """A pydantic field goes by either of its names, and is served by one."""
    by_alias = isinstance(template, type)
    kind: Any = template if by_alias else type(template)
    names = {}
    if is_model(kind):
        for name, info in kind.model_fields.items():
            names[name] = names[info.alias] = (by_alias and info.alias) or name
    return names


def _takes_any_key(template: Any) -> bool:
    kind = typing.get_origin(template) or template
    if typing.is_typeddict(kind):
        return False
    return issubclass(kind if isinstance(kind, type) else type(template), dict)


def _fields_of(template: Any) -> Iterator[Field]:
    """Of a state's class; or of a value, which has them all already, and is not shown."""
    kind: Any = typing.get_origin(template) or template
    if isinstance(kind, type):
        yield from _declared(kind, by_alias=True)
    elif isinstance(template, dict):
        for name, value in template.items():
            yield Field(str(name), _hint_of(value), OPTIONAL)
    else:
        for each in _declared(type(template), by_alias=False):
            yield dataclasses.replace(each, default=OPTIONAL)


def _hint_of(value: Any) -> Any:
    if isinstance(value, str | bool | list | dict) or type(value) is int:
        return type(value)
    return float if isinstance(value, float) else Any


def _declared(kind: Any, *, by_alias: bool) -> list[Field]:
    if is_model(kind):
        return [
            Field((by_alias and info.alias) or name, info.annotation, info, info.description or "")
            for name, info in kind.model_fields.items()
        ]
    if not (dataclasses.is_dataclass(kind) or typing.is_typeddict(kind)):
        return []
    try:
        fields = fields_of(kind, (), {})
    except NameError as error:
        raise ConfigError(f"The state {kind.__name__} cannot be described: {error}.") from None
    # A flow starts a TypedDict empty, and its steps fill it.
    empty = typing.is_typeddict(kind)
    return [dataclasses.replace(each, default=OPTIONAL) if empty else each for each in fields]


def _is_public(field: Field) -> bool:
    """Neither private by its name, nor a live object that JSON cannot give."""
    try:
        shape_of_fields([field])
    except ConfigError:
        return False
    return not field.name.startswith("_")


def _is_required(field: Field) -> bool:
    return bool(shape_of_fields([field]).schema.get("required"))
