"""Which of the steps that a small model lists are made now, which later, and which not at all.

It writes every step at once, also one that needs the result of another. So a step that may need
one is not run as written: it is noted in the history, and the model writes it again when it has
seen the results. Nothing is kept outside the history, so a resumed run goes on alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from crewai_py.engine.call_evidence import Evidence, required_values, values_in
from crewai_py.engine.loose_json import NotJSON, parse_at, unfenced
from crewai_py.llm.messages import Message, ToolCall, ToolSpec

UNKNOWN = "?"
"""What the model writes for an argument that it does not have yet."""

_NOTED_STEP = re.compile(r"^(Next|Then): (\S+) ?(.*)$", re.MULTILINE)
_BEFORE_A_STEP = re.compile(r'\A\{\s*"steps"\s*:\s*\[|\s*,')
_COMBINES = re.compile(r"\b(?:sum|total|compare|combine)\b", re.IGNORECASE)
_TRIES = 2  # Of a call that fails, since the failure may pass.
_CLEAR_MENTION = 2  # Words. One is often chance.


class PlanStep(NamedTuple):
    words: str
    call: ToolCall

    def as_json(self) -> dict[str, Any]:
        return {"step": self.words, "name": self.call.name, "arguments": self.call.arguments}


class LaterStep(NamedTuple):
    tool: str
    words: str
    needs_result: bool

    def as_note(self) -> str:
        words = " ".join(self.words.split())
        return f"{'Next' if self.needs_result else 'Then'}: {self.tool} {words}"


def read_steps(reply: str) -> list[PlanStep]:
    """The whole ones before the step that answers, even if the reply was cut off."""
    text, at, steps = unfenced(reply), 0, []
    while before := _BEFORE_A_STEP.match(text, at):
        try:
            value, at = parse_at(text, before.end())
        except NotJSON:
            break
        match value:
            case {"name": str(name), "arguments": dict(arguments)}:
                steps.append(PlanStep(str(value.get("step", "")), ToolCall(name, arguments)))
            case _:
                break
    return steps


class WorkSoFar:
    """What the messages since the task was set say of the work on it."""

    def __init__(self, work: Sequence[Message], is_effect: Callable[[str], bool]) -> None:
        self.is_effect = is_effect
        self.results = [each for each in work if each.answers]
        self.calls = [each.answers for each in work if each.answers]
        turn = max((at for at, each in enumerate(work) if each.tool_calls), default=0)
        self.has_failed = any(each.failed for each in work[turn:])
        """Whether one of the latest calls did."""
        noted = _NOTED_STEP.findall(work[turn].content) if self.results else []
        self.planned = [LaterStep(tool, words, lead == "Next") for lead, tool, words in noted]

    def is_planned(self, call: ToolCall) -> bool:
        return any(step.tool == call.name for step in self.planned)

    def has_worked(self, call: ToolCall) -> bool:
        pairs = zip(self.calls, self.results, strict=True)
        return any(_same(made, call) and not result.failed for made, result in pairs)

    def is_spent(self, call: ToolCall) -> bool:
        """A small model repeats a call when it is done, and the tool may have effects.

        Only a new effect of another tool since then is a reason to make the call again.
        """
        failures: list[bool] = []
        worked: list[ToolCall] = []
        for made, result in zip(self.calls, self.results, strict=True):
            if _same(made, call):
                failures.append(result.failed)
            elif not result.failed and not any(_same(made, each) for each in worked):
                worked.append(made)
                if made.name != call.name and self.is_effect(made.name):
                    failures.clear()
        return not all(failures) or len(failures) >= _TRIES


class Plan:
    """`steps` are those that are still needed: first the ones of `calls`, then those put off."""

    def __init__(
        self,
        steps: Sequence[PlanStep],
        tools: Sequence[ToolSpec],
        progress: WorkSoFar,
        evidence: Evidence,
    ) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._progress, self._evidence = progress, evidence
        self.steps = self._needed([self._with_defaults(step) for step in steps])
        self.calls: list[ToolCall] = []
        self.is_doubtful = False
        """Whether the first call looks as if it was made only because the tool was there."""
        ready = [step for step in self.steps if not self._has_unknown(step.call)]
        fits = [self._fit(step) for step in ready]
        if not {"clear", "doubtful"}.intersection(fits):
            return
        start = fits.index("clear" if "clear" in fits else "doubtful")
        if progress.is_effect(ready[start].call.name):
            start = 0  # It may rely on the steps before it, so none of them is passed over.
        self.is_doubtful, first = fits[start] != "clear", ready[start]
        at = self.steps.index(first)
        waiting = [step for step in self.steps[:at] if self._has_unknown(step.call)]
        self.steps = [first, *waiting, *self.steps[at + 1 :]]
        for step in self.steps:
            if self.calls and self._must_wait(step.call):
                break
            self.calls.append(step.call)

    def later(self) -> list[LaterStep]:
        """The steps that are put off, from this reply or an earlier one."""
        if rest := self.steps[len(self.calls) :]:
            return [LaterStep(call.name, words, self._lacks_value(call)) for words, call in rest]
        left = list(self._progress.planned)
        for call in self.calls:
            if made := next((each for each in left if each.tool == call.name), None):
                left.remove(made)
        return left

    def _with_defaults(self, step: PlanStep) -> PlanStep:
        """An optional argument that is not known is left out."""
        tool = self._tools.get(step.call.name)
        required = tool.parameters.get("required", ()) if tool else ()
        given = step.call.arguments.items()
        arguments = {name: value for name, value in given if value != UNKNOWN or name in required}
        return PlanStep(step.words, ToolCall(step.call.name, arguments))

    def _needed(self, steps: Sequence[PlanStep]) -> list[PlanStep]:
        """Without the steps that only say again what is done, or what this reply has said."""
        kept: list[PlanStep] = []
        for step in steps:
            is_effect = self._progress.is_effect(step.call.name)
            if not self._is_done(step.call) and not _absorb(kept, step, is_effect):
                kept.append(step)
        return kept

    def _is_done(self, call: ToolCall) -> bool:
        progress = self._progress
        is_repeat = progress.has_worked(call) and progress.is_effect(call.name)
        return progress.is_spent(call) or (is_repeat and not progress.is_planned(call))

    def _fit(self, step: PlanStep) -> Literal["clear", "doubtful", "none"]:
        call, progress, evidence = step.call, self._progress, self._evidence
        tool = self._tools.get(call.name)
        called = [x for x in self._tools.values() if any(x.name == c.name for c in progress.calls)]
        if tool is None or tool in called or evidence.is_foreign or evidence.names(tool, called):
            return "clear"
        values = required_values(tool, call.arguments)
        # Beside a value that is given, a 1 is the "a" of "buy a pizza".
        is_given = evidence.gives_all([value for value in values if value != 1] or values)
        planned = next((each for each in progress.planned if each.tool == call.name), None)
        if planned and ((planned.needs_result and is_given) or not progress.is_effect(call.name)):
            return "clear"
        mentions = evidence.mentions(tool, called)
        is_related = mentions or Evidence(step.words).mentions(tool)
        if is_given:
            return "clear" if is_related else "doubtful"
        if mentions >= _CLEAR_MENTION:
            return "clear"
        return "doubtful" if is_related or progress.results else "none"

    def _must_wait(self, call: ToolCall) -> bool:
        """In place of a result it writes "?", something made up, or another call's argument.

        And whether an effect is wanted at all may depend on what another tool finds.
        """
        others = [each for each in self.calls if each.name != call.name]
        if others and self._progress.is_effect(call.name):
            return True
        taken = {value for each in others for value in values_in(each.arguments)}
        is_copied = not taken.isdisjoint(values_in(call.arguments))
        return is_copied or call in self.calls or self._lacks_value(call)

    def _has_unknown(self, call: ToolCall) -> bool:
        return UNKNOWN in values_in(call.arguments) and not self._evidence.quotes(UNKNOWN)

    def _lacks_value(self, call: ToolCall) -> bool:
        tool = self._tools.get(call.name)
        if tool is None or self._has_unknown(call):
            return True
        return not self._evidence.gives_all(required_values(tool, call.arguments))


def _absorb(kept: list[PlanStep], step: PlanStep, is_effect: bool) -> bool:
    """Whether `step` belongs to one of the last steps with its tool, which then takes it in.

    The model spreads one call's arguments over steps ("find it", "filter it"), and it uses the
    tool once more for what is the answer's job ("compare the two").
    """
    given, combines = step.call.arguments, not is_effect and _COMBINES.search(step.words)
    for at in reversed(range(len(kept))):
        words, earlier = kept[at]
        if earlier.name != step.call.name:
            break
        if combines and not _COMBINES.search(f"{words} {earlier.name}"):
            return True
        if earlier.arguments | given == given | earlier.arguments:
            kept[at] = PlanStep(words, ToolCall(earlier.name, earlier.arguments | given))
            return True
    return False


def _same(one: ToolCall, other: ToolCall) -> bool:
    return (one.name, one.arguments) == (other.name, other.arguments)
