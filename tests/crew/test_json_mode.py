"""The tool mode for small models, against a scripted model."""

import asyncio
import json
import random
from dataclasses import dataclass
from typing import Literal

import pytest

from crewai_py import Agent, Conversation, Prompts, RunPaused, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import BaseLLM, Delta, Fallback, Reply
from crewai_py.schema import Shape
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of, last_told, spied_tools
from tests.support.json_replies import JSON, bare, choices, ending, plan, step
from tests.support.model_server import APIS, model_server

SMALL = 1_700_000_000


def run(script, tools, **options):
    llm = MockLLM(script)
    return crew_of(llm, tools, agent=JSON, **options).kickoff(), llm


ADD = bare("add", a=1, b=2)


@dataclass
class Sum:
    total: int


@pytest.mark.parametrize("api", APIS)
def test_a_crew_uses_a_tool_over_every_wire_format(api):
    tools, calls = spied_tools()
    with model_server([ADD, ending("It is 3.")]) as server:
        result = crew_of(server.llm(api), tools, agent=JSON).kickoff()
    assert (result.raw, calls) == ("It is 3.", [("add", 1, 2)])
    assert not any("tools" in body for body in server.bodies)
    assert ('"anyOf"' in json.dumps(server.bodies[0])) == (api != "messages")


@pytest.mark.parametrize("wrap", [lambda llm: llm, Fallback], ids=["alone", "in a chain"])
@pytest.mark.parametrize(
    ("card", "is_json"),
    [
        ({"parameters": SMALL}, True),
        ({"parameters": SMALL, "capabilities": ["completion"]}, True),
        ({"parameters": SMALL, "capabilities": ["completion", "tools", "thinking"]}, False),
        ({"parameters": 8 * 10**9}, False),
        ({"parameters": None}, False),
        ({"capabilities": None}, False),
    ],
)
def test_auto_goes_by_what_ollama_says_of_the_model_and_makes_no_extra_call(card, is_json, wrap):
    tools, calls = spied_tools()
    script = [ADD, ending("3")] if is_json else [ToolCall("add", {"a": 1, "b": 2}), "3"]
    with model_server(script, **card) as server:
        assert crew_of(wrap(server.llm("ollama")), tools).kickoff().raw == "3"
    assert [("format" in body, "tools" in body) for body in server.bodies] == [
        (is_json, not is_json)
    ] * 2
    assert calls == [("add", 1, 2)]


def test_ollama_does_not_penalise_repeats_under_a_schema_unless_told_to():
    with model_server([ending("A"), ending("B"), "C"], parameters=SMALL) as server:
        for extra in ({}, {"options": {"repeat_penalty": 1.3}}):
            crew_of(server.llm("ollama", extra_body=extra), spied_tools()[0]).kickoff()
        server.llm("ollama").call("Hi")
    assert [body["options"].get("repeat_penalty") for body in server.bodies] == [1, 1.3, None]


def test_a_named_mode_and_an_agent_without_tools_are_left_alone():
    with model_server(["One", "Two"], parameters=SMALL) as server:
        llm = server.llm("ollama")
        crew_of(llm, spied_tools()[0], agent={"tool_mode": "native"}).kickoff()
        assert crew_of(llm).kickoff().raw == "Two"
    assert not any("format" in body for body in server.bodies)


def test_no_call_is_ever_forced_and_the_work_is_restated_in_one_message():
    def fail() -> str:
        """Always fails."""
        raise ValueError("No such thing.")

    tools = [*spied_tools()[0], tool(fail)]
    first = plan(step("search", "search the job", query="job"), step("add", "add it", a="?", b=2))
    result, llm = run([first, bare("fail"), ADD, ending("3")], tools)
    assert result.raw == "3"
    assert [choices(each) for each in llm.requests] == [
        ["steps", "textbook_knowledge"],
        ["next_call", "give_up"],
        ["corrected_call", "give_up"],
        ["next_call", "answer"],
    ]
    told = [each.messages[-1].content for each in llm.requests]
    assert told[1].endswith("Next step: add it. Now call add for results for job.")
    assert told[2].endswith("fail failed: ValueError\n\nRead the error, and correct the call.")
    assert told[3].endswith(
        'Task: Do the job.\n\nDone so far:\nsearch {"query":"job"} returned: results for job\n'
        "fail{} failed: ValueError\n"
        'add {"a":1,"b":2} returned: 3'
    )
    assert not any("add" in each.content for each in llm.requests[-1].messages[1:-1])


def test_every_agent_starts_with_the_same_examples_and_a_turn_only_adds_to_the_last():
    llm = MockLLM([ADD, ending("3")] * 2)
    for role in ("Clerk", "Judge"):
        Agent(role, llm=llm, tools=spied_tools()[0], **JSON).kickoff("Add 1 and 2.")
    first, second, other, _ = llm.requests
    assert first.messages[:-1] == second.messages[:-1] == other.messages[:-1]
    assert second.messages[-1].content.startswith(first.messages[-1].content)
    assert other.messages[-1].content.startswith("You are Judge.")
    assert sum(len(each.content) for each in first.messages[:-1]) < 1700


def test_a_task_that_needs_no_tool_takes_one_call():
    tools, calls = spied_tools()
    result, llm = run([ending("Paris", "textbook_knowledge")], tools)
    assert (result.raw, calls, len(llm.requests)) == ("Paris", [], 1)


@pytest.mark.parametrize("again", [bare("search", query="a"), bare("search", query="a", limit=5)])
def test_a_call_that_worked_is_not_made_again(again):
    tools, calls = spied_tools()
    tools[1].idempotent = tools[1].parallel = True  # It only reads.
    result, llm = run([again, ADD, again, ending("Found.")], tools)
    assert (result.raw, calls) == ("Found.", [("search", "a", 5), ("add", 1, 2)])
    assert choices(llm.requests[-1]) == ["answer"]


def test_a_call_is_made_again_after_a_new_effect_and_not_in_a_circle():
    tools, calls = spied_tools()
    search = bare("search", query="a")
    result, _ = run([search, ADD, search, ADD, ending("Found.")], tools)
    assert (result.raw, [name for name, *_ in calls]) == ("Found.", ["search", "add", "search"])


def test_a_call_that_the_server_filed_under_reasoning_is_made():
    tools, calls = spied_tools()
    result, _ = run([Reply(reasoning=ADD), ending("3")], tools)
    assert (result.raw, calls) == ("3", [("add", 1, 2)])


def test_a_call_that_fails_is_made_twice_at_most():
    attempts = []
    broken = tool(lambda: attempts.append(1) or 1 / 0, name="broken")
    result, _ = run([bare("broken")] * 3 + [ending("It is broken.", "give_up")], [broken])
    assert (result.raw, len(attempts)) == ("It is broken.", 2)


def test_the_schema_holds_each_tool_to_its_own_arguments():
    @dataclass
    class Line:
        product: str
        units: int

    def order(lines: list[Line], speed: Literal["slow", "fast"] = "slow") -> str:
        """Place an order.

        Args:
            lines: What to buy.
        """

    _, llm = run([ending("No.")], [tool(order), tool(lambda: "", name="ping")])
    reply = Shape(llm.requests[0].output_schema)
    lines = [{"product": "lamp", "units": 2}]
    good = [step("order", lines=lines, speed="fast"), step("order", lines="?")]
    bad = [step("order", lines='[{"product": "lamp"}]'), step("ping", host="a"), step("other")]
    problems = [bool(reply.problems({"steps": [each]})) for each in (*good, *bad)]
    assert problems == [False] * 2 + [True] * 3
    assert "$ref" not in json.dumps(reply.schema)
    assert (
        '- order(lines: list[{product: string, units: integer}], speed?: "slow"|"fast"): '
        "Place an order. lines: What to buy."
    ) in last_told(llm)


@pytest.mark.parametrize(
    ("kind", "arguments", "value"),
    [(Sum, {"total": 3}, Sum(3)), (list[int], [3], [3]), (int, 3, 3)],
)
def test_a_typed_answer_is_held_to_its_type_while_tools_are_on(kind, arguments, value):
    last = ending(arguments)
    result, llm = run([ADD, last], spied_tools()[0], task={"output_type": kind})
    reply = Shape(llm.requests[-1].output_schema)
    assert result.value == value
    assert not reply.problems(json.loads(last))
    assert reply.problems(json.loads(ending("Three")))


def test_a_tool_may_have_the_name_of_an_ending():
    answer = tool(lambda text: f"Sent {text}", name="answer")
    result, _ = run([bare("answer", text="hi"), ending("Done.")], [answer])
    assert (result.raw, result.tool_traces[0].output) == ("Done.", "Sent hi")


@pytest.mark.parametrize("last", ["It is 3.", bare("answer", text="It is 3.")])
def test_a_server_that_ignores_the_schema_still_works(last):
    tools, calls = spied_tools()
    result, _ = run([ToolCall("add", {"a": 1, "b": 2}), last], tools)
    assert (result.raw, calls) == ("It is 3.", [("add", 1, 2)])


def test_a_cut_off_call_never_runs_and_a_cut_off_answer_is_continued_as_text():
    tools, calls = spied_tools()
    cut = [ADD[:40], ending('Say "once upon a time', "textbook_knowledge")[:-7]]
    rest = ending('Say "once upon a time".')
    result, _ = run([*(Reply(each, finish_reason="length") for each in cut), rest], tools)
    assert (result.raw, calls) == ('Say "once upon a time".', [])


def test_a_rejected_answer_is_retold_with_its_feedback():
    def guardrail(output):
        return output.raw == "3" or (False, "Use the tool.")

    script = [ending("4", "textbook_knowledge"), ADD, ending("3")]
    result, llm = run(script, spied_tools()[0], task={"guardrail": guardrail})
    assert result.raw == "3"
    assert (
        "Do the job.\n\nDone so far:\nYou answered: 4\nYour answer was rejected: Use"
        in last_told(llm)
    )


def test_a_conversation_keeps_its_earlier_turns_apart_from_the_task():
    llm = MockLLM([ending("Hello.", "textbook_knowledge"), ADD, ending("3")])
    chat = Conversation(Agent("Clerk", llm=llm, tools=spied_tools()[0], **JSON))
    chat.send("Hi")
    assert chat.send("Add them.").raw == "3"
    *_, asked, answered, now = llm.requests[-1].messages
    assert (asked.content, answered.content) == ("You are Clerk.\n\nHi", "Hello.")
    assert "Task: Add them.\n\nDone so far:\nadd" in now.content


def test_its_wording_can_be_replaced():
    prompts = Prompts(json="Appelle.", json_result="{name} = {result}")
    _, llm = run([ADD, ending("3")], spied_tools()[0], prompts=prompts)
    assert llm.requests[0].messages[0].content.endswith("Appelle.")
    assert last_told(llm).endswith("add = 3")


def test_a_resumed_run_asks_what_an_unbroken_one_would(tmp_path):
    def crew(script, approval, **options):
        pay = tool(lambda: "Paid.", name="pay", requires_approval=approval)
        llm = MockLLM(script)
        return crew_of(llm, [pay, *spied_tools()[0]], agent=JSON, **options), llm

    steps = [step("pay", "pay for it"), step("add", "add it up", a="?", b=2)]
    script = [plan(*steps), ending("Paid.", "give_up")]
    unbroken, expected = crew(script, approval=False)
    unbroken.kickoff()
    journal = SQLiteJournal(tmp_path / "runs.db")
    with pytest.raises(RunPaused) as paused:
        crew(script[:1], approval=True, journal=journal)[0].kickoff(run_id="r")
    journal.decide("r", paused.value.pending[0].id, approve=True)
    resumed, llm = crew(script[1:], approval=True, journal=journal)
    assert resumed.kickoff(run_id="r").raw == "Paid."
    assert llm.requests[0].messages == expected.requests[1].messages


class InPieces(BaseLLM):
    def __init__(self, reply, rng):
        self._reply, self._rng = reply, rng

    async def complete(self, request):
        rest = self._reply
        while rest:
            size = self._rng.randint(1, 7)
            await request.listener(Delta(rest[:size]))
            rest = rest[size:]
        await asyncio.sleep(0)
        return Reply(self._reply)


@pytest.mark.parametrize("seed", range(20))
def test_an_answer_streams_as_its_text_wherever_the_reply_is_cut(seed):
    rng = random.Random(seed)
    text = "A" + "".join(rng.choices('ab "\\\n\t/é😀{}:u', k=80)) + "Z"
    value = {"textbook_knowledge": text}
    reply = json.dumps(value, ensure_ascii=seed % 2, indent=rng.choice([None, 2]))
    events = list(crew_of(InPieces(reply, rng), spied_tools()[0], agent=JSON).kickoff_stream())
    tokens = [each.text for each in events if each.type == "token"]
    assert "".join(tokens) == text
    assert max(map(len, tokens)) <= 8
    assert "discard" not in [each.type for each in events]


def test_an_answer_may_be_a_bare_number_and_is_never_the_unknown():
    result, llm = run([ADD, ending("?"), ending(3)], spied_tools()[0])
    assert result.raw == "3"
    assert not Shape(llm.requests[-1].output_schema).problems({"answer": 3})
