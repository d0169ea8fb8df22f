"""What can send an answer back: guardrails, an evaluation, a manager's review, and a person."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from crewai_py._util.frozen import changed, fields_of, frozen
from crewai_py._util.json import as_json
from crewai_py._util.text import render
from crewai_py._util.threads import in_thread
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.loop import AgentLoop, answer_format
from crewai_py.engine.policies import AgenticLoop, Guardrail
from crewai_py.engine.spec import AgentSpec, CrewSpec, TaskSpec, review_inputs
from crewai_py.engine.structured import read_structured
from crewai_py.engine.tools import Toolbox, ToolCache
from crewai_py.errors import CrewError, GuardrailError, crashed
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.messages import Message, Purpose
from crewai_py.outputs import TaskOutput
from crewai_py.run.calling import call_back, call_function, name_of
from crewai_py.run.step import Serializer, Step
from crewai_py.schema import InvalidValue, Shape, to_json
from crewai_py.tools.base import Tool


@frozen
class Verdict:
    passed: bool
    feedback: str = ""
    replacement: Any = None
    """Text or JSON data that stands for the answer from here on."""
    advisory: bool = False
    """With no retry left, the answer stands, with a warning."""


_VERDICT = Serializer[Verdict](fields_of, lambda stored: Verdict(**stored))


@frozen(eq=False)
class Check:
    name: str
    judge: Callable[[TaskOutput, Step], Awaitable[Verdict]]
    retries: int
    by: AgentSpec | None = None
    """The agent that judges, if it is not the one that answered."""
    allows_tools: bool = True
    """In the retry."""
    serializer: Serializer[Verdict] = _VERDICT
    fix: str = ""
    """What the error advises when no retry is left."""


class Rejection(NamedTuple):
    feedback: str
    allows_tools: bool


class Checks:
    """Those of one task, with how often each has rejected an answer."""

    def __init__(self, step: Step, task: TaskSpec, checks: Sequence[Check]) -> None:
        self._step, self._task, self._checks = step, task, checks
        self._rejections: Counter[Check] = Counter()

    @classmethod
    def of_task(
        cls, step: Step, task: TaskSpec, agent: AgentSpec, crew: CrewSpec, review: Check | None
    ) -> Self:
        """The cheapest come first: guardrails, then models, then a person."""
        retries = task.guardrail_max_retries
        checks = [_guardrail_check(rule, llm, agent, retries) for rule, llm in task.guardrails]
        if loop := task.loop or agent.loop:
            evaluator = crew.agents.get(loop.evaluator)
            judge = functools.partial(_evaluate, loop, evaluator, agent)
            checks.append(
                Check("evaluation", judge, loop.max_refinements, evaluator, not loop.rewrite_only)
            )
        if review:
            checks.append(review)
        if task.human_input:
            checks.append(Check("a person", functools.partial(_ask_person, task, agent), retries))
        return cls(step, task, checks)

    async def first_rejection(self, output: TaskOutput) -> Rejection | None:
        """Run the checks, which may edit `output`. Raises if one rejects it with no retry left."""
        step, rejections = self._step, self._rejections
        for check in self._checks:
            verdict = await self._verdict(check, output)
            if verdict.passed:
                if verdict.replacement is not None:
                    _replace_answer(self._task, check, output, verdict.replacement)
                continue
            rejections[check] += 1
            step.emit("guardrail_blocked", name=check.name, content={"feedback": verdict.feedback})
            if rejections[check] > check.retries and not verdict.advisory and step.retries_reset():
                rejections[check] = 0
            if rejections[check] <= check.retries:
                return Rejection(verdict.feedback, check.allows_tools)
            told = f"The answer to {self._task.name!r} was rejected by {check.name!r}"
            if rejections[check] > 1:
                told += f" {rejections[check]} times"
            if not verdict.advisory:
                message = f"{told}: {verdict.feedback}\n{check.fix}".rstrip()
                raise GuardrailError(message, raw=output.raw, feedback=verdict.feedback)
            step.warn(f"{told}, and stands as it is.", verdict.feedback)
        return None

    async def _verdict(self, check: Check, output: TaskOutput) -> Verdict:
        shown = replace(output)._add_findings(self._step.span)

        async def judge(step: Step) -> Verdict:
            verdict = await check.judge(shown, step)
            step.attrs["passed"] = verdict.passed
            return verdict

        if check.by:
            step = check.by.timed(check.by.step(self._step, "check", check.name))
        else:
            step = self._step.child("check", check.name)
        return await step.run(judge, check.serializer)


async def check_stand_in(
    step: Step, task: TaskSpec, agent: AgentSpec, crew: CrewSpec, output: TaskOutput
) -> None:
    """Hold the answer of a task that has ended to the crew's guardrails. It cannot be retried."""
    checks = [_guardrail_check(rule, judge, agent, 0) for rule, judge in crew.guardrails]
    checks = [changed(check, retries=0) for check in checks]
    while await Checks(step, task, checks).first_rejection(output):
        pass  # A resume has reset a recorded rejection: ask today's guardrails.


def _replace_answer(task: TaskSpec, check: Check, output: TaskOutput, new: Any) -> None:
    if task.shape is None:
        if new != output.raw:
            output.raw, output.value = (new, None) if isinstance(new, str) else (as_json(new), new)
        return
    try:
        data = read_structured(new, task.shape) if isinstance(new, str) else task.shape.coerce(new)
        output.raw, output.value = as_json(data), task.shape.load(data)
    except InvalidValue as invalid:
        raise GuardrailError(
            f"The guardrail {check.name} replaced the answer to {task.name!r} with one that does "
            f"not match its output_type: {invalid}. To keep the answer, return True.",
            raw=output.raw,
        ) from None


# The kinds of check


@dataclass(eq=False, repr=False)
class Judgement:
    reason: Annotated[str, "One sentence on whether the answer meets the rule."]
    passed: bool


@dataclass(eq=False, repr=False, kw_only=True)
class Evaluation:
    feedback: str = ""
    score: Annotated[float, {"minimum": 0, "maximum": 100}]


def _guardrail_check(rule: Guardrail, llm: BaseLLM | None, agent: AgentSpec, retries: int) -> Check:
    if isinstance(rule.rule, str):
        # The judge is not the author: it gets none of the agent's persona.
        system = Message("system", render(agent.prompts.judge_system))
        judge = changed(agent, system=system, llm=llm or agent.llm)
        work = functools.partial(_judge_sentence, rule.rule, judge)
    else:
        work = functools.partial(_call_rule, rule.rule or rule.check)
    return Check(rule._label, work, retries if rule.max_retries is None else rule.max_retries)


async def _judge_sentence(rule: str, judge: AgentSpec, output: TaskOutput, step: Step) -> Verdict:
    values = {"rule": rule, "description": output.description, "answer": output.raw}
    question = render(judge.prompts.judge, **values)
    judgement = await ask_for(step, judge, question, shape_of(Judgement), "judge")
    return Verdict(judgement.passed, f"{judgement.reason} The rule is: {rule}")


async def _call_rule(function: Callable[..., Any], output: TaskOutput, step: Step) -> Verdict:
    shown = replace(output)  # CrewAI's guardrails edit the output that they are given.
    unchanged = [output.raw]
    with contextlib.suppress(InvalidValue):
        unchanged.append(to_json(output.value))  # Now, since the function may edit it in place.
    try:
        result = await call_back(step, "guardrail", function, shown)
    except CrewError as error:
        if type(error) is not CrewError:
            raise
        crash = error.__cause__ or error
        rejection = crashed(GuardrailError, f"The guardrail {name_of(function)}", crash)
        rejection.raw = output.raw
        raise rejection from crash
    passed, value = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(passed, bool):
        got = "None" if passed is None else f"a {type(passed).__name__}"
        raise GuardrailError(
            f"The guardrail {step.name} returned {got} as its verdict. Return True, "
            '(True, new_answer) or (False, "what is wrong") on every path, and put a test such as '
            "re.search() in bool().",
            raw=output.raw,
        )
    if passed is False:
        return Verdict(False, str(value or f"It failed the check {step.name}."))
    if value is None or isinstance(value, TaskOutput):
        edited = value or shown
        value = edited.raw if edited.raw != output.raw or edited.value is None else edited.value
    try:
        replacement = to_json(value)
    except InvalidValue as invalid:
        message = f"The guardrail {step.name} replaced the answer with what is not JSON: {invalid}"
        raise GuardrailError(message, raw=output.raw) from None
    step.attrs["replaced"] = replacement not in unchanged
    return Verdict(True, replacement=replacement)


async def _evaluate(
    loop: AgenticLoop,
    evaluator: AgentSpec | None,
    author: AgentSpec,
    output: TaskOutput,
    step: Step,
) -> Verdict:
    if evaluator or loop.evaluator is None:
        judge, tools = (evaluator, evaluator.tools) if evaluator else (author, ())
        question = render(
            judge.prompts.evaluate,
            description=output.description,
            expected_output=output.expected_output,
            answer=output.raw,
        )
        evaluation = await ask_for(step, judge, question, shape_of(Evaluation), "evaluate", tools)
    else:
        evaluation = await _ask_crew(loop.evaluator, author, output, step)
    step.attrs["score"] = evaluation.score
    scored = f"It scored {evaluation.score:g} of 100, and needs {loop.pass_score}."
    return Verdict(evaluation.score >= loop.pass_score, f"{scored} {evaluation.feedback}".strip())


async def _ask_crew(crew: Any, agent: AgentSpec, output: TaskOutput, step: Step) -> Any:
    inputs = {**step.context.inputs, **review_inputs(output)}
    review = await call_function(step, crew.kickoff_async, inputs)
    shape = shape_of(Evaluation)
    try:
        return shape.load(read_structured(review.raw, shape))
    except InvalidValue:  # The one repair: have the review put into the form.
        question = render(agent.prompts.evaluation_format, review=review.raw)
        return await ask_for(step, agent, question, shape, "evaluate", repairs=0)


async def _ask_person(task: TaskSpec, agent: AgentSpec, output: TaskOutput, step: Step) -> Verdict:
    from crewai_py.journal.decisions import EXPIRY, Decision
    from crewai_py.run.approvals import ask_until_usable

    schema = task.shape.schema if task.shape else {"type": "string"}

    def check_edit(decision: Decision) -> None:
        if task.shape and decision.result is not None:
            task.shape.load(decision.result)

    decision, _ = await ask_until_usable(step, "review", check_edit, text=output.raw, schema=schema)
    if decision.by == EXPIRY and not step.retries_reset():
        message = f"Nobody reviewed the answer to {task.name!r} within decision_timeout."
        raise GuardrailError(message, raw=output.raw)
    if task.keep_feedback and decision.feedback.strip() and decision.by != EXPIRY:
        await in_thread(
            functools.partial(task.keep_feedback, agent.declared_role, decision.feedback)
        )
    feedback = decision.feedback or "It was not accepted."
    return Verdict(bool(decision.approve), feedback, decision.result)


# Questions that the engine itself puts to a model: a verdict, a score, an assignment


async def ask_for(
    step: Step,
    agent: AgentSpec,
    question: str,
    shape: Shape,
    purpose: Purpose,
    tools: Sequence[Tool] = (),
    *,
    repairs: int = 1,
    read: Callable[[str, Shape], Any] = read_structured,
) -> Any:
    prompt = TaskPrompt(question, answer_format=answer_format(agent, shape))
    loop = AgentLoop(step, agent, prompt, purpose, Toolbox(agent, tools, ToolCache()))
    _, value = await loop.typed_answer(shape, repairs, read=read)
    return value


@functools.cache
def shape_of(kind: type) -> Shape:
    """The shape of one of the engine's own types, built on first use."""
    return Shape(kind)
