"""What a user attaches to an agent or a task to steer its work: hooks, guardrails and so on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_callback,
    expect_count,
    expect_flag,
    strict_keywords,
)
from crewai_py._util.frozen import frozen
from crewai_py._util.lazy import lists_keywords
from crewai_py.outputs import TaskOutput
from crewai_py.run.calling import RunContext, name_of

if TYPE_CHECKING:
    from crewai_py.llm.messages import Message, Reply, Request, ToolCall
    from crewai_py.outputs import ToolTrace, Value
    from crewai_py.run.hints import Callback, HasKickoff, InferredCallback, ModelLike, P, Q, R, S

    class ToolMessage(Message):
        answers: ToolCall


GuardrailLike: TypeAlias = "Guardrail | Callback[TaskOutput[Value]] | str"


class Opaque:
    """As a field of a user's pydantic model, it is taken as it is, and not looked into."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> dict[str, Any]:
        return {"type": "is-instance", "cls": cls}


@lists_keywords
@strict_keywords
@frozen(kw_only=True)
class Hooks(Opaque):
    """Plain or async functions. Each may take a `RunContext` second; None changes nothing."""

    before_model: Callback[Request] | None = None
    """Gets the `Request`. Return another to send instead, a `Reply` or text to answer in the
    model's place, or False to block the call, which fails the task."""
    after_model: Callback[Reply] | None = None
    """Gets the `Reply`. Return another, or text, to replace it; False fails the task."""
    before_tool: Callback[ToolCall] | None = None
    """Gets the `ToolCall`, with valid arguments. Return a dict of other arguments. Return False
    or raise `ToolError` to block the call; the model is told."""
    after_tool: Callback[ToolTrace] | None = None
    """Gets the call's `ToolTrace`. Return text to replace the result; False withholds it."""

    if TYPE_CHECKING:  # See `InferredCallback`.

        def __init__(
            self,
            *,
            before_model: InferredCallback[Request, P] | None = None,
            after_model: InferredCallback[Reply, Q] | None = None,
            before_tool: InferredCallback[ToolCall, R] | None = None,
            after_tool: InferredCallback[ToolTrace, S] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            expect_callback(function, f"Hooks({name}=)")


@strict_keywords
class Guardrail:
    """A rule with settings. Or subclass it and write `check`.

    The rule is a sentence, which a model judges, or a plain or async function of the `TaskOutput`
    and, if it likes, a `RunContext`. The function returns:

    - `True`: the answer passes;
    - `(True, value)`: it passes, and `value` replaces it;
    - `(False, "feedback")` or `False`: the agent is told, and tries again.
    """

    rule: Callable[..., Any] | str | None = None
    name: str = ""
    llm: Any = None
    """The judge of a sentence; by default the agent's own model."""
    max_retries: int | None = None
    """By default the task's `guardrail_max_retries`."""

    def __init__(
        self,
        rule: InferredCallback[TaskOutput, P] | str | None = None,
        *,
        name: str = "",
        llm: ModelLike | None = None,
        max_retries: int | None = None,
    ) -> None:
        if type(self).check is Guardrail.check:
            ok = callable(rule) or (isinstance(rule, str) and bool(rule.strip()))
            ok = ok and not isinstance(rule, type)
            expect(ok, "A guardrail", "a function or a sentence", rule)
            expect_callback(None if isinstance(rule, str) else rule, "A guardrail")
        if max_retries is not None:
            expect_count(max_retries, "Guardrail(max_retries=)")
            self.max_retries = max_retries
        self.rule, self.name, self.llm = rule, name or self.name, llm or self.llm

    def check(self, output: TaskOutput, context: RunContext) -> Any:
        raise NotImplementedError

    @property
    def _label(self) -> str:
        if isinstance(self.rule, str):
            return self.name or self.rule[:60]
        return self.name or name_of(self.rule or self)


def as_guardrails(given: Any, where: str) -> list[Guardrail]:
    rules = as_list(given, where)
    return [rule if isinstance(rule, Guardrail) else Guardrail(rule) for rule in rules]


@lists_keywords
@strict_keywords
@frozen(kw_only=True)
class HistoryPolicy(Opaque):
    """How an agent makes room in a long history. Its functions may be plain or async, and may take
    a `RunContext` second."""

    max_tokens: int | None = None
    """Make room when a prompt is larger, and not only at 70% of the model's window."""
    keep_tokens: int | None = None
    """So much of the latest work stays whole, as the newest results always do."""
    keep: Callback[ToolMessage] | None = None
    """Gets a tool's `Message`, and says whether it stays when other results are moved out."""
    summarize: bool | Callback[list[Message]] = True
    """False leaves old turns out with no summary. A function gets their messages, and writes it."""
    llm: ModelLike | None = None
    """For summaries. By default the agent's own."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            expect_count(self.max_tokens, "HistoryPolicy(max_tokens=)", least=1)
        expect_count(self.keep_tokens or 0, "HistoryPolicy(keep_tokens=)")
        expect_callable(self.keep, "HistoryPolicy(keep=)")
        ok = isinstance(self.summarize, bool) or callable(self.summarize)
        expect(ok, "HistoryPolicy(summarize=)", "True, False or a function", self.summarize)


DEFAULT_HISTORY = HistoryPolicy()


@lists_keywords
@strict_keywords
@frozen(kw_only=True)
class AgenticLoop(Opaque):
    """Plan, execute, evaluate, refine. An agent or a task takes it as `loop=`; the task's wins."""

    evaluator: HasKickoff | None = None
    """Who scores the answer: an `Agent`, a `Crew`, or by default the working agent itself.
    A crew gets the inputs `task`, `expected_output` and `answer`."""
    pass_score: int = 70
    """Out of 100."""
    max_refinements: int = 2
    """After these, an answer that still scores too low raises `GuardrailError`."""
    plan: bool = True
    """Whether an agent that has tools writes a plan first."""
    rewrite_only: bool = False
    """Refine with tools off."""

    def __post_init__(self) -> None:
        expect_count(self.max_refinements, "AgenticLoop(max_refinements=)")
        expect_flag(self.plan, "AgenticLoop(plan=)")
        expect_flag(self.rewrite_only, "AgenticLoop(rewrite_only=)")
        ok = isinstance(self.pass_score, int | float) and 0 <= self.pass_score <= 100
        expect(ok, "AgenticLoop(pass_score=)", "a number from 0 to 100", self.pass_score)
        ok = self.evaluator is None or hasattr(self.evaluator, "kickoff_async")
        expect(ok, "AgenticLoop(evaluator=)", "an Agent or a Crew", self.evaluator)
