"""Tools with unusual results: images, generators, and calls with no answer."""

import asyncio
import itertools
from typing import Generic, TypeVar

import pytest

from crewai_py import ConfigError, ModelError, OutcomeUnknown, Tool, ToolResult, tool
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes, crew_of, last_told
from tests.support.journals import pending_of

PNG = b"\x89PNG\r\n\x1a\n-a-chart"


@tool
def chart() -> ToolResult:
    """Draw the chart."""
    return ToolResult("Here it is.", images=[PNG])


def unanswered(**options):
    def send() -> str:
        """Send it."""
        raise OutcomeUnknown("The server hung up.")

    return tool(send, **options)


@both_modes
def test_a_tools_image_reaches_the_model_even_after_a_resume(native, journal):
    llm = MockLLM([ToolCall("chart", {}), ModelError("Down.", reason="quota"), "Up."], native)
    crew = crew_of(llm, [chart], journal=journal)
    with pytest.raises(ModelError):
        crew.kickoff(run_id="r")
    crew.kickoff(run_id="r")
    assert [[image.data for image in r.messages[-1].images] for r in llm.requests[1:]] == [
        [PNG]
    ] * 2


def test_a_model_that_cannot_see_gets_the_text_and_the_user_a_warning():
    replies = ["Action: chart\nAction Input: {}", "Done."]

    class TextOnly:
        def call(self, messages):
            return replies.pop(0)

    result = crew_of(TextOnly(), [chart]).kickoff()
    assert result.raw == "Done."
    assert "was not shown a tool's images" in result.warnings[0]


def test_a_call_with_no_answer_is_in_doubt(journal):
    crew = crew_of([ToolCall("send", {}), "Unsure."], [unanswered()])
    assert "unknown. The server hung up." in crew.kickoff().warnings[0]
    assert crew.agents[0].llm.requests[-1].tool_choice == "none"
    crew = crew_of([ToolCall("send", {})], [unanswered()], journal=journal)
    assert [each.kind for each in pending_of(crew.kickoff)] == ["in_doubt"]


def test_an_idempotent_call_with_no_answer_has_just_failed():
    crew = crew_of([ToolCall("send", {}), "Later."], [unanswered(idempotent=True)])
    assert (crew.kickoff().warnings, last_told(crew.agents[0].llm)) == ([], "The server hung up.")


def test_a_url_among_the_servers_is_refused_without_being_quoted():
    with pytest.raises(ConfigError, match="MCPServerHTTP") as refusal:
        crew_of([], agent={"mcps": ["https://example.test/mcp?key=hush"]})
    assert "hush" not in str(refusal.value)


def test_a_tool_class_can_be_generic():
    class Box(Tool, Generic[TypeVar("T")]):
        def run(self) -> int:
            return 7

    assert Box[int]()() == 7


def counting():
    yield from range(3)


async def counting_async():
    for number in range(3):
        yield number


def endless():
    return itertools.count()


async def awaits_a_cancelled_task():
    inner = asyncio.ensure_future(asyncio.sleep(9))
    inner.cancel()
    await inner


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (counting, "[0, 1, 2]"),
        (counting_async, "[0, 1, 2]"),
        (endless, "more than 100,000 items"),
        (awaits_a_cancelled_task, "RuntimeError"),
    ],
)
def test_the_model_is_told_what_became_of_an_unusual_tool(function, told):
    crew = crew_of([ToolCall(function.__name__, {}), "Done."], [function])
    assert told in crew.kickoff().tool_traces[0].output


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


def test_an_error_or_a_result_that_cannot_be_shown_does_not_end_the_run():
    def power(exponent: int) -> int:
        """Ten to that power."""
        if exponent < 0:
            raise Unprintable
        return 10**exponent

    calls = [ToolCall("power", {"exponent": each}) for each in (-1, 5000)]
    failed, huge = crew_of([*calls, "No."], [power]).kickoff().tool_traces
    assert "Unprintable" in failed.output
    assert "cannot be shown" in huge.output
