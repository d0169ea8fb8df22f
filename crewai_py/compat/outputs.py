"""Results in CrewAI's shape. They keep the core's attributes too."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from crewai_py.outputs import CrewOutput as CoreCrewOutput
from crewai_py.outputs import Output, ToolTrace, Usage
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.schema import to_json


class OutputFormat(enum.StrEnum):
    JSON = "json"
    PYDANTIC = "pydantic"
    RAW = "raw"


class _Dumps:
    """What projects call on a pydantic model to have its data."""

    def _data(self) -> dict[str, Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._data().items())

    def model_dump(
        self, *, include: Any = None, exclude: Any = None, exclude_none: bool = False, **_: Any
    ) -> dict[str, Any]:
        wanted = {n: v for n, v in self if n in (include or [n]) and n not in (exclude or ())}
        return {n: v for n, v in wanted.items() if v is not None or not exclude_none}

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(**options), indent=indent, ensure_ascii=False)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        made = copy.deepcopy(self) if deep else copy.copy(self)
        vars(made).update(update or {})
        return made

    if not TYPE_CHECKING:  # To a checker it would hide the type of that name.
        dict = model_dump


class UsageMetrics(Usage, _Dumps):
    def __init__(
        self, *, total_tokens: int = 0, cache_creation_tokens: int = 0, **counts: Any
    ) -> None:
        """The total is always the sum of the prompt's and the completion's."""
        if cache_creation_tokens:
            counts["cache_write_tokens"] = cache_creation_tokens
        super().__init__(**counts)

    @property
    def cache_creation_tokens(self) -> int:
        return self.cache_write_tokens

    def add_usage_metrics(self, usage_metrics: Usage) -> None:
        for name, value in dataclasses.asdict(self + usage_metrics).items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, usage: Usage) -> Self:
        return cls(**dataclasses.asdict(usage))

    def _data(self) -> dict[str, Any]:
        added = {name: getattr(self, name) for name in ("total_tokens", "cache_creation_tokens")}
        return added | dataclasses.asdict(self)


@dataclass(kw_only=True)
class _Result(Output, _Dumps):
    pydantic: Any = None
    json_dict: dict[str, Any] | None = None
    tool_failures: list[Any] = dataclasses.field(default_factory=list)

    @property
    def has_tool_failures(self) -> bool:
        return bool(self.tool_failures)

    @classmethod
    def of(cls, output: Output, as_json: bool = False) -> Self:
        """`as_json` is for a task with `output_json`, whose model only checks the answer."""
        model: Any = output.pydantic
        data = output.json_dict
        if as_json and model is not None:
            data = model.model_dump(mode="json")  # By name, and not by alias.
            model = None
        fields = {each.name: getattr(output, each.name) for each in dataclasses.fields(output)}
        fields["token_usage"] = UsageMetrics.of(output.token_usage)
        made = cls(**fields, pydantic=model, json_dict=data if model is None else None)
        if isinstance(made, CoreCrewOutput) and (history := getattr(output, "_history", None)):
            made._keep(history)
        if isinstance(made, CoreCrewOutput) and (messages := getattr(output, "_messages", None)):
            made._messages = messages
        return made

    def __setattr__(self, name: str, new: Any) -> None:
        # The core looks at `value` to see what a guardrail has made of an answer.
        is_edit = name in vars(self) or self.value is None
        if name in ("pydantic", "json_dict") and new is not None and is_edit:
            self.value = new
        object.__setattr__(self, name, new)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, Any]:
        """So that a flow's state can have a field of this class."""
        dump = {"type": "function-plain", "function": lambda output: output.model_dump()}
        return {"type": "is-instance", "cls": cls, "serialization": dump}

    @property
    def json(self) -> str:
        if self.pydantic is None and self.json_dict is None:
            raise ValueError("This output is plain text. Give its task output_json=.")
        return json.dumps(to_json(self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        return dict(self.json_dict or (self.pydantic.model_dump() if self.pydantic else {}))

    def _data(self) -> dict[str, Any]:
        shown = ["name", "description", "expected_output", "agent", "raw", "pydantic", "json_dict"]
        data = {name: to_json(getattr(self, name)) for name in shown if hasattr(self, name)}
        return data | {"token_usage": UsageMetrics.of(self.token_usage).model_dump()}

    def __getitem__(self, name: str) -> Any:
        if hasattr(self.pydantic, name):
            return getattr(self.pydantic, name)
        if name not in (fields := self.json_dict or {}):
            raise KeyError(f"This output has no field {name!r}.")
        return fields[name]

    def __str__(self) -> str:
        return str(self.pydantic or self.json_dict or self.raw)


@dataclass(kw_only=True)
class TaskOutput(_Result, CoreTaskOutput):
    summary: str = ""
    output_format: OutputFormat = OutputFormat.RAW
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.summary = " ".join(self.description.split(" ")[:10]) + "..."
        if self.value is not None:
            self.output_format = OutputFormat("json" if self.pydantic is None else "pydantic")

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"summary": self.summary, "output_format": self.output_format}

    @property
    def raw_output(self) -> str:
        """An older name, as are the two below."""
        return self.raw

    @property
    def exported_output(self) -> Any:
        return self.pydantic or self.json_dict or self.raw

    result = exported_output


@dataclass(kw_only=True)
class CrewOutput(_Result, CoreCrewOutput):
    @property
    def usage_metrics(self) -> dict[str, Any]:
        return UsageMetrics.of(self.token_usage).model_dump()

    @property
    def agent_role(self) -> str:
        return self.tasks_output[-1].agent if self.tasks_output else ""

    def _data(self) -> dict[str, Any]:
        tasks = [each.model_dump() for each in self.tasks_output if isinstance(each, TaskOutput)]
        return super()._data() | {"tasks_output": tasks}


class LiteAgentOutput(CrewOutput):
    """The result of an agent's own kickoff."""

    agent_role: str = ""
    usage_metrics: Any = None

    def __init__(
        self, *, agent_role: str = "", usage_metrics: Any = None, messages: Any = (), **fields: Any
    ) -> None:
        is_counted = "token_usage" in fields
        fields.setdefault("token_usage", UsageMetrics(**dict(usage_metrics or {})))
        super().__init__(**fields)
        self.agent_role = agent_role or super().agent_role
        self.usage_metrics = super().usage_metrics if is_counted else usage_metrics
        self._messages = functools.partial(list, messages)

    def _data(self) -> dict[str, Any]:
        own = ("agent_role", "usage_metrics", "messages")
        return super()._data() | {name: to_json(getattr(self, name)) for name in own}


class TextOutput(str):
    """For a project from the time when a kickoff returned text. It has the result's attributes."""

    _output: CrewOutput

    @classmethod
    def of(cls, output: CrewOutput) -> Self:
        text = cls(output)
        text._output = output
        return text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        return getattr(self._output, name)

    def __getitem__(self, key: Any) -> Any:
        return self._output[key] if isinstance(key, str) else super().__getitem__(key)


@dataclass
class AgentAction:
    """What a `step_callback` gets after a tool call."""

    thought: str
    tool: str
    tool_input: str
    text: str
    result: str | None = None


@dataclass
class AgentFinish:
    """What it gets with the answer."""

    thought: str
    output: Any
    text: str


def as_step(step: ToolTrace | CoreTaskOutput) -> AgentAction | AgentFinish:
    if isinstance(step, CoreTaskOutput):
        return AgentFinish("", step.raw, step.raw)
    arguments = json.dumps(step.arguments, ensure_ascii=False)
    text = f"Action: {step.tool}\nAction Input: {arguments}\nObservation: {step.output}"
    return AgentAction("", step.tool, arguments, text, step.output)
