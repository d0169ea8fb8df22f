"""What a run gives back: its outputs, with the usage, facts, tool calls and steps behind them."""

from __future__ import annotations

import functools
import json
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from crewai_py._util.checks import expect_text, strict_keywords
from crewai_py._util.frozen import frozen
from crewai_py.errors import described
from crewai_py.schema import to_json

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", covariant=True, bound=Any, default=Any)
else:
    Value = TypeVar("Value", covariant=True)


@dataclass(kw_only=True)
class Output(Generic[Value]):
    """What the outputs of a task, a crew and a flow have in common."""

    raw: str = ""
    """The answer as text; with an `output_type`, as JSON."""
    value: Value = None  # type: ignore[assignment]
    """The answer as the task's `output_type`; None without one."""
    token_usage: Usage = field(default_factory=lambda: _NO_USAGE)
    usage_by_agent: dict[str, Usage] = field(default_factory=dict, repr=False)
    facts: list[Fact] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    tool_traces: list[ToolTrace] = field(default_factory=list, repr=False)
    duration: float = field(default=0.0, compare=False)
    """In seconds."""

    @property
    def final(self) -> str:
        return self.raw

    @property
    def pydantic(self) -> Any:
        """`value`, if it is a pydantic model."""
        return self.value if hasattr(self.value, "model_dump") else None

    @property
    def json_dict(self) -> dict[str, Any] | None:
        """`value` as plain JSON data, if that is an object."""
        data = to_json(self.value)
        return data if isinstance(data, dict) else None

    def to_dict(self) -> dict[str, Any]:
        return self.json_dict or {}

    def __getitem__(self, name: str) -> Any:
        if self.value is None:
            raise KeyError(f"{name!r}: this output has no fields. Give the task an output_type=.")
        if isinstance(self.value, dict) or not hasattr(self.value, name):
            return self.to_dict()[name]
        return getattr(self.value, name)

    def __str__(self) -> str:
        return self.raw

    def _repr_html_(self) -> str:
        from crewai_py._util.notebook import notebook_html

        tokens = f"{self.token_usage.total_tokens:,} tokens"
        parts = [*self._heading(), tokens, f"{self.duration:.2f} s"]
        title = " · ".join(part for part in parts if part)
        return notebook_html(title, self.raw, self.warnings, self._table())

    def _add_findings(self, span: Span) -> Self:
        """Set its usage, facts, warnings and traces to those of `span` and all below it."""
        by_agent: dict[str, Usage] = {}
        facts: list[Fact] = []
        self.usage_by_agent, self.warnings, self.tool_traces = by_agent, [], []
        for each in span.findings():
            if isinstance(each, AgentUsage):
                before = by_agent.get(each.agent)
                by_agent[each.agent] = before + each.usage if before else each.usage
            elif isinstance(each, ToolTrace):
                self.tool_traces.append(each)
            elif isinstance(each, Fact):
                facts.append(each)
            elif isinstance(each, str):
                self.warnings.append(each)
        self.token_usage = functools.reduce(operator.add, by_agent.values() or [_NO_USAGE])
        self.facts = distinct(facts) if facts else []
        self.duration = span.elapsed()
        return self

    def _heading(self) -> list[str]:
        return []

    def _table(self) -> list[tuple[object, ...]]:
        rows = [
            (each.tool, each.arguments, f"Failed: {each.output}" if each.failed else each.output)
            for each in self.tool_traces
        ]
        return [("Tool", "Arguments", "Result"), *rows]


@dataclass(kw_only=True)
class TaskOutput(Output[Value]):
    """What one task came to."""

    name: str = ""
    description: str = field(default="", repr=False)
    expected_output: str = field(default="", repr=False)
    agent: str = ""
    """The role of the agent that gave the answer."""
    status: Literal["completed", "failed", "skipped"] = "completed"
    """Only the answer of a completed task reaches other tasks."""
    error: Exception | None = field(default=None, compare=False)

    def _heading(self) -> list[str]:
        return [self.name, self.agent, self.status, described(self.error) if self.error else ""]


@dataclass(kw_only=True)
class RunOutput(Output[Value]):
    """The output of a whole run, which also keeps its steps for a report."""

    # A slot and not a field, so that no prompt goes along when a result is stored or sent as JSON.
    __slots__ = ("_history",)

    run_id: str = ""
    replayed: bool = field(default=False, compare=False, repr=False)
    """The run had finished before, and this is its recorded result."""

    def _keep(self, history: Span) -> None:
        self._history = history

    def _heading(self) -> list[str]:
        history = getattr(self, "_history", None)
        return [f"Run {self.run_id}", history.status if history else ""]


@dataclass(kw_only=True)
class CrewOutput(RunOutput[Value]):
    """`raw` and `value` are those of the last task that completed; the rest covers the run."""

    __slots__ = ("_messages",)
    if TYPE_CHECKING:
        _messages: Callable[[], list[Any]] = field(init=False)

    tasks_output: list[TaskOutput] = field(default_factory=list, repr=False)
    """In the order of declaration, failed and skipped tasks included."""
    earlier_answer: str = field(default="", repr=False)
    """In a conversation, the answer to the turn before, if that had to be finished first."""

    @property
    def messages(self) -> list[Any]:
        """The whole history as `Message` objects, with the tool calls and their results."""
        if not hasattr(self, "_messages"):
            raise AttributeError(
                "This result has no messages: they stay out of one that a flow has stored. Put "
                "to_dicts(result.messages) in the state, in the step that makes the kickoff."
            )
        return self._messages()

    @property
    def usage_by_task(self) -> dict[str, Usage]:
        return {output.name: output.token_usage for output in self.tasks_output}

    def _table(self) -> list[tuple[object, ...]]:
        ends = [(t, described(t.error) if t.error else t.raw) for t in self.tasks_output]
        rows = [(t.name, t.agent, t.status, t.token_usage.total_tokens, end) for t, end in ends]
        return [("Task", "Agent", "Status", "Tokens", "Answer"), *rows]


@frozen
class Usage:
    """Token counts as the servers reported them, for one reply or summed over many."""

    prompt_tokens: int = 0
    """All input tokens, the cached ones included."""
    completion_tokens: int = 0
    """All output tokens, the reasoning ones included."""
    cached_prompt_tokens: int = 0
    reasoning_tokens: int = 0
    successful_requests: int = 0
    """Counted by the run; a model leaves it at 0."""
    cost: float | None = None
    """By the prices, or as the provider reports it. None unless every reply's cost is known."""
    cache_write_tokens: int = 0
    """The input tokens that were written to the provider's cache, where that is billed apart."""

    def __post_init__(self) -> None:
        used = self.prompt_tokens or self.completion_tokens or self.successful_requests
        if self.cost is None and not used:
            object.__setattr__(self, "cost", 0.0)  # Nothing was used, so the cost is known.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Usage) -> Usage:
        cost = None
        if self.cost is not None and other.cost is not None:
            # Rounded, so that the sum does not depend on the order in which replies came.
            cost = round(self.cost + other.cost, 12)
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_prompt_tokens + other.cached_prompt_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.successful_requests + other.successful_requests,
            cost,
            self.cache_write_tokens + other.cache_write_tokens,
        )


_NO_USAGE: Usage = Usage()


@strict_keywords
@dataclass(frozen=True)
class Fact:
    """A claim with its source. Only tools make facts; a model's text never becomes one."""

    claim: str
    source_org: str = ""
    source_url: str = ""
    payload: InitVar[object] = None
    """The raw data behind the claim: bytes, text or JSON. Only its hash is kept."""
    payload_hash: str = ""
    """SHA-256 in hex, of `payload` or else of the claim."""
    collected_at: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)
    agent: str = ""
    """Set by the run, like `task`, `tool` and `step`."""
    task: str = ""
    tool: str = ""
    step: str = ""
    """The key of the tool call that made it, as in that call's trace and events."""

    def __post_init__(self, payload: object) -> None:
        expect_text(self.claim, "Fact(claim=)", required=True)
        if "@" in str(self.source_url):  # A fact goes into later prompts, and to callers.
            from crewai_py._util.masking import without_password

            object.__setattr__(self, "source_url", without_password(str(self.source_url)))
        if not self.payload_hash:
            digest = _sha256(self.claim if payload is None else payload)
            object.__setattr__(self, "payload_hash", digest)

    def __str__(self) -> str:
        source = ", ".join(part for part in (self.source_org, self.source_url) if part)
        return f"{self.claim} ({source})" if source else self.claim


def distinct(facts: Iterable[Fact]) -> list[Fact]:
    """The first of each. One payload can bear several claims, so the hash alone is not enough."""
    first: dict[tuple[str, str], Fact] = {}
    for fact in facts:
        first.setdefault((fact.payload_hash, fact.claim), fact)
    return list(first.values())


def _sha256(payload: object) -> str:
    import hashlib

    if not isinstance(payload, bytes):
        text = payload if isinstance(payload, str) else json.dumps(payload, default=str)
        payload = text.encode(errors="backslashreplace")
    return hashlib.sha256(payload).hexdigest()


@frozen
class ToolTrace:
    """One tool call that a model asked for, whether or not the tool ran."""

    tool: str
    arguments: Any
    """As JSON, after coercion; for a call that was refused, as the model gave them."""
    output: str
    """The result as text, or what the model was told of the failure."""
    failed: bool = False
    duration: float = field(default=0.0, compare=False)
    """In seconds."""
    cached: bool = False
    delegated: bool = False
    """The call asked another agent, the memory or the history, so `output` is no evidence."""
    agent: str = ""
    step: str = ""
    """The call's key in the run; empty if the tool did not run."""


class AgentUsage(NamedTuple):
    """What one reply has used, and which agent asked for it."""

    agent: str
    usage: Usage


class UnsavedMemory(NamedTuple):
    """Something to be remembered, once the task whose key is `task` has succeeded."""

    id: str
    text: str
    agent: str
    task: str


Finding: TypeAlias = AgentUsage | Fact | ToolTrace | UnsavedMemory | str
"""What a step adds to a result. A text is a warning."""


class Span:
    """What one step of a run did. The step fills it in as it goes, and the result keeps the tree.

    It is plain data, with no way back to the run's `deps`, models or journal.
    """

    status = ""
    """Empty if it never began."""
    error = ""
    """The name of the error's class. Its message is `content["error"]`."""
    start: float | None = None
    """In seconds, on a clock that the spans of one run share."""
    duration = 0.0
    replayed = False
    has_result = False
    """Its work returned, or its result came from the journal."""
    found_before = 0
    """How many of its parent's own findings come before it."""

    def __init__(self, kind: str, name: str = "", key: str = "", agent: str = "") -> None:
        self.kind, self.name, self.key, self.agent = kind, name, key, agent
        self.attrs: dict[str, Any] = {}
        self.content: dict[str, Any] = {}
        """Bodies, for the listeners that ask for them."""
        self.details: dict[str, Any] = {}
        """More bodies, for a report alone."""
        self.found: list[Finding] = []
        """Its own findings."""
        self.children: list[Span] = []

    def elapsed(self) -> float:
        if self.status == "running" and self.start is not None:
            return time.perf_counter() - self.start
        return self.duration

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()

    def findings(self) -> list[Finding]:
        """Its own and those below it, in the order of declaration and never of completion."""
        found: list[Finding] = []
        taken = 0
        for child in self.children:
            if child.found_before > taken:
                found += self.found[taken : child.found_before]
                taken = child.found_before
            found += child.findings() if child.children else child.found
        return found + self.found[taken:]

    def findings_of(self, kind: type[T]) -> list[T]:
        return [each for each in self.findings() if isinstance(each, kind)]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A flow copies the results in its state at each step.
