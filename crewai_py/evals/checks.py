"""Checks give a run a score from 0 to 1: functions, a judge, and the built-in ones."""

from __future__ import annotations

import functools
import inspect
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any, NamedTuple, TypeAlias

from crewai_py._util.checks import as_list, expect, expect_count, expect_text, strict_keywords
from crewai_py._util.json import as_json
from crewai_py._util.text import excerpt, render
from crewai_py._util.threads import in_thread
from crewai_py.agent import Agent
from crewai_py.engine.loose_json import unfenced
from crewai_py.engine.prompts import DEFAULT_PROMPTS, Prompts
from crewai_py.errors import ConfigError, described
from crewai_py.evals.cases import Case
from crewai_py.evals.results import CaseResult
from crewai_py.llm.adapters import as_llm
from crewai_py.outputs import Output, RunOutput
from crewai_py.run.calling import name_of, takes_second
from crewai_py.run.hints import ModelLike
from crewai_py.run.step import Step
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import as_tools

TOP_GRADE = 10


class Verdict(NamedTuple):
    score: float
    feedback: str = ""


@dataclass(kw_only=True)
class Score:  # A judge's answer. A docstring would change its schema, which journals hold.
    feedback: Annotated[str, "One sentence on how well the answer does the task."]
    score: Annotated[int, {"minimum": 1, "maximum": TOP_GRADE}]


AskJudge: TypeAlias = Callable[[Agent, str], Awaitable[Score]]
"""Puts a question to a judge, inside the evaluation's budget and journal."""


class Check(ABC):
    name: str
    _needs_expected = False

    @abstractmethod
    async def score(self, result: CaseResult, ask: AskJudge) -> Verdict | None:
        """`result` may be of a run that failed. None is for a check that does not apply to it."""


class FunctionCheck(Check):
    def __init__(self, function: Callable[..., Any], top: int = 1) -> None:
        """The function's numbers go from 0 to `top`."""
        self._function, self._top = function, top
        self._needs_expected = function in (equals, contains)
        self.name = "check" if name_of(function) == "<lambda>" else name_of(function)

    async def score(self, result: CaseResult, ask: AskJudge) -> Verdict:
        if result.error:
            return Verdict(0)
        case = [result.case] if takes_second(self._function, "case") else []
        try:
            given = await in_thread(functools.partial(self._function, result.output, *case))
            given = await given if inspect.isawaitable(given) else given
        except Exception as error:  # A poor answer is what makes most checks raise.
            return Verdict(0, described(error))
        score, feedback = given if isinstance(given, tuple) and len(given) == 2 else (given, "")
        if isinstance(score, bool):
            return Verdict(float(score), str(feedback or ""))
        # None could be a test that passed its asserts, or a `re.search` that found nothing.
        if not (isinstance(score, Real) and 0 <= float(score) <= self._top):
            raise ConfigError(
                f"The check {self.name!r} returned {str(score)[:50]}. Return True, False or 0 to "
                f"{self._top}."
            )
        return Verdict(float(score) / self._top, str(feedback or ""))


@strict_keywords
class Judge(Check):
    """A model grades the answer from 1 to 10 by `criteria`, and by the case's `expected`."""

    def __init__(
        self,
        llm: ModelLike,
        criteria: str = "",
        *,
        name: str = "judge",
        prompts: Prompts | None = None,
    ) -> None:
        expect_text(criteria, "Judge(criteria=)")
        expect_text(name, "Judge(name=)", required=True)
        expect(llm is not None, "Judge(llm=)", "a model", llm)
        self.name, self.criteria, self.llm = name, criteria, as_llm(llm, "Judge(llm=)")
        self._prompts = prompts or DEFAULT_PROMPTS
        self._agent = Agent("Judge", llm=self.llm, system_prompt=self._prompts.judge_system)
        self._needs_expected = not criteria

    def _check_ready(self, step: Step) -> None:
        self._agent._spec_to_answer({}).check_ready(step)

    async def score(self, result: CaseResult, ask: AskJudge) -> Verdict | None:
        """It sees the inputs and not the target's prompts, so all variants are judged alike."""
        if result.error:
            return Verdict(0)
        case = result.case
        right = "" if case.expected is None else _as_text(case.expected)
        wanted = render(self._prompts.score_against, criteria=self.criteria, expected=right)
        return await self._grade(ask, _as_text(case.inputs), wanted, result.output.raw)

    async def _grade(self, ask: AskJudge, task: str, wanted: str, answer: str) -> Verdict:
        question = render(
            self._prompts.score, description=task, expected_output=wanted, answer=answer
        )
        graded = await ask(self._agent, question)
        return Verdict(graded.score / TOP_GRADE, graded.feedback)


def named_checks(
    given: Any, where: str, taken: Iterable[str] = (), top: int = 1
) -> dict[str, Check]:
    """From one check, a list, or a dict by name. A name that is in use gets a number."""
    is_named = isinstance(given, Mapping)
    pairs = given.items() if is_named else [(None, each) for each in as_list(given, where)]
    named: dict[str, Check] = {}
    for label, each in pairs:
        wanted = "functions of the output, or a Judge"
        expect(callable(each) or isinstance(each, Check), where, wanted, each)
        if each in (called, not_called, Judge):
            raise ConfigError(f"{where} got {each.__name__} itself. Write {each.__name__}(...).")
        check = each if isinstance(each, Check) else FunctionCheck(each, top)
        name = str(label) if is_named else check.name
        if isinstance(check, FunctionCheck):
            check.name = name
        named[f"{name} {len(named) + 1}" if name in (*named, *taken) else name] = check
    return named


# The answer


def equals(output: RunOutput, case: Case) -> tuple[bool, str]:
    """The answer is `expected`, but for case, spacing, a full stop, and quotes or bold type."""
    answer = output.value.raw if isinstance(output.value, Output) else output.raw
    if _same(_as_data(case.expected), answer):
        return True, ""
    if output.value is not None and _same(_as_data(case.expected), _as_data(output.value)):
        return True, ""
    return False, f"Expected {_quoted(case.expected)}, got {_quoted(answer)}."


def contains(output: RunOutput, case: Case) -> tuple[bool, str]:
    """The answer has `expected`, or each item of a list, and not as part of a word or number."""
    parts = _items(case.expected)
    texts = [_plain(_as_text(part)) for part in parts]
    if not (texts and all(texts)):
        return False, "The expected answer is empty, so there is nothing to look for."
    for text, part in zip(texts, parts, strict=True):
        if not _is_in(text, _folded(output.raw)):
            return False, f"{_quoted(part)} is not in {_quoted(output.raw)}."
    return True, ""


_WRAPPED = re.compile(r"""(\*\*|__|[`"'*])(.+)\1|[“«](.+)[”»]""")
_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?")
"""With no leading zero, which marks a code."""
# Of scripts that put spaces between their words: Latin, Greek, Cyrillic, Hebrew, Arabic, Indic.
_WORD = r"[0-9a-z\u00df-\u00f6\u00f8-\u0dff\u1e00-\u1fff]"
# A hyphen after a word or a number is no sign. A unit may follow, as in "12kg".
_NUMERAL = re.compile(rf"(?<!{_WORD})-?[$€£]?\.?\d++(?:[.,]\d++)*+")
_SPELLINGS = str.maketrans("−‘’", "-''")


def _items(expected: Any) -> list[Any]:
    """A CSV cell can only spell a list. One of numbers stays a text, as the citation "[1]" is."""
    if isinstance(expected, list | tuple | set | frozenset):
        return list(expected)
    spelled = _spelled(expected)
    is_list = isinstance(spelled, list) and all(isinstance(each, str) for each in spelled)
    return spelled if is_list and spelled else [expected]


def _same(expected: Any, got: Any) -> bool:
    """Both are JSON data. A text stands for the number, list or object that it spells."""
    if isinstance(expected, str) and isinstance(got, str) and _plain(expected) == _plain(got):
        return True
    expected, got = _spelled(expected), _spelled(got)
    if isinstance(expected, dict) and isinstance(got, dict):
        return expected.keys() == got.keys() and all(_same(v, got[k]) for k, v in expected.items())
    if isinstance(expected, list) and isinstance(got, list):
        return len(expected) == len(got) and all(map(_same, expected, got))
    return type(expected) is type(got) and bool(expected == got)


def _spelled(value: Any) -> Any:
    if not isinstance(value, str):
        return Decimal(str(value)) if type(value) in (int, float) else value
    if _NUMBER.fullmatch(plain := _plain(value)):
        return Decimal(plain.replace(",", ""))
    if plain in ("true", "false"):
        return plain == "true"
    try:
        data = json.loads(unfenced(value.strip()))
    except (ValueError, RecursionError):
        return value
    return data if isinstance(data, dict | list | None) else value


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text.casefold()).translate(_SPELLINGS).split())


def _plain(text: str) -> str:
    text = _folded(text)
    for _ in range(3):  # As in **"Paris."**
        text = text.removesuffix(".").removesuffix("。")
        if wrapped := _WRAPPED.fullmatch(text):
            text = (wrapped[2] or wrapped[3]).strip()
    return text


def _is_in(text: str, answer: str) -> bool:
    if _NUMBER.fullmatch(text):
        return _spelled(text) in _numbers_in(answer)
    before = f"(?<!{_WORD})" if re.match(_WORD, text[0]) else ""
    # "C" is not in "C++", nor "can" in "can't"; but "Ann" is in "Ann's".
    after = rf"(?!{_WORD}|\+\+|#|'t\b)" if re.match(_WORD, text[-1]) else ""
    return bool(re.search(before + re.escape(text) + after, answer))


def _numbers_in(answer: str) -> Iterator[object]:
    """Outside brackets "1,5" may be one and a half, so it is neither 1 nor 5."""
    for found in _NUMERAL.finditer(answer):
        numeral = re.sub("[$€£]", "", found[0])
        is_list = answer.endswith("[", 0, found.start()) and not _NUMBER.fullmatch(numeral)
        for each in numeral.split(",") if is_list else [numeral]:
            yield _spelled(re.sub(r"^(-?)\.", r"\g<1>0.", each))


def _as_data(value: Any) -> Any:
    try:
        return to_json(value.value if isinstance(value, Output) else value)
    except InvalidValue:  # A flow may return any object.
        return value


def _as_text(value: Any) -> str:
    data = _as_data(value)
    return data if isinstance(data, str) else as_json(data)


def _quoted(value: Any) -> str:
    return repr(excerpt(_as_text(value), 100))


# The tools


def called(
    tool: Any, arguments: Mapping[str, Any] | None = None, *, times: int | None = None
) -> Callable[[RunOutput], tuple[bool, str]]:
    """The tool ran and did not fail, with at least these `arguments`: ever, or exactly `times`."""
    name, wanted = _tool_name(tool, "called()"), _as_data(arguments or {})
    expect(isinstance(wanted, dict), "called(arguments=)", "a dict", arguments)
    expect_count(times or 0, "called(times=)")

    def has_arguments(given: Any) -> bool:
        return all(key in given and _same(value, given[key]) for key, value in wanted.items())

    def check(output: RunOutput) -> tuple[bool, str]:
        ran = (each for each in output.tool_traces if each.tool == name and not each.failed)
        count = sum(has_arguments(each.arguments) for each in ran)
        is_met = count > 0 if times is None else count == times
        return is_met, "" if is_met else _calls_in(output)

    check.__name__ = f"called {name}"
    return check


def not_called(tool: Any = None) -> Callable[[RunOutput], tuple[bool, str]]:
    """The model did not ask for this tool, or for any. A call that was refused counts."""
    name = None if tool is None else _tool_name(tool, "not_called()")

    def check(output: RunOutput) -> tuple[bool, str]:
        was_asked = any(name in (None, each.tool) for each in output.tool_traces)
        return not was_asked, _calls_in(output) if was_asked else ""

    check.__name__ = f"not called {name}" if name else "no calls"
    return check


def _tool_name(tool: Any, where: str) -> str:
    name = as_tools([tool], where)[0].name if callable(tool) else getattr(tool, "name", tool)
    expect(isinstance(name, str) and bool(name), where, "a tool or its name", tool)
    return str(name)


def _calls_in(output: RunOutput) -> str:
    calls = [
        f"{each.tool}({excerpt(as_json(each.arguments), 100)}){', which failed' * each.failed}"
        for each in output.tool_traces
    ]
    return excerpt(f"It called {'; '.join(calls) or 'no tool'}.", 500)
