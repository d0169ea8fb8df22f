"""How replies are read: the shapes that real models write."""

import json
import random

import pytest

from crewai_py import ModelError, OutputError, tool
from crewai_py.engine import loose_json
from crewai_py.testing import MockLLM, Reply, ToolCall
from tests.support.crews import both_modes, crew_of, last_told, spied_tools
from tests.support.shared import shared


def read(reply, native=False):
    """What a reply leads to: the tool calls made, the answer, and the model."""
    tools, calls = spied_tools()
    llm = MockLLM([reply, "Final Answer: second"], native)
    return calls, crew_of(llm, tools).kickoff(), llm


def read_json(reply, output_type):
    llm = MockLLM([reply])
    return crew_of(llm, task={"output_type": output_type, "max_repairs": 0}).kickoff().value


def test_every_collected_reply_is_read_as_expected():
    cases = json.loads(shared("data/model_replies.json").read_text(encoding="utf-8"))
    assert len(cases) > 40
    for case in cases:
        assert outcome_of(case) == case["expect"], case["name"]


def outcome_of(case):
    if case["mode"] == "json":
        llm = MockLLM([case["reply"], {"second": 1}])
        value = crew_of(llm, task={"output_type": {"type": "object"}}).kickoff().value
        return {"retry": True} if len(llm.requests) == 2 else {"value": value}
    calls, result, llm = read(case["reply"])
    if calls:
        return {"tool": result.tool_traces[0].tool, "arguments": result.tool_traces[0].arguments}
    return {"retry": True} if len(llm.requests) == 2 else {"final": result.raw}


def test_fault_1_an_action_runs_and_what_the_model_invented_after_it_is_dropped():
    reply = 'Action: add\nAction Input: {"a": 2, "b": 3}\nObservation: 99\nFinal Answer: 99'
    calls, result, llm = read(reply)
    assert calls == [("add", 2, 3)]
    assert result.raw == "second"
    assert "99" not in llm.requests[1].text
    assert (llm.requests[0].stop, llm.requests[1].stop) == ((), ("\nObservation:",))


def test_fault_1_after_final_answer_all_is_answer():
    answer = 'Notes\nAction: add\nAction Input: {"a": 1, "b": 1}\nObservation: fine'
    calls, result, _ = read(f"Final Answer: {answer}")
    assert (calls, result.raw) == ([], answer)


@pytest.mark.parametrize(
    "reply",
    [
        '__Action__: add\n__Action Input__: {"a": 1, "b": 2}',
        '### Action: `add`\n### Action Input: `{"a": 1, "b": 2}`',
        '- ACTION : functions.add\n- ACTION INPUT : {"a": 1, "b": 2}',
        'Thought: easy. Action: add Action Input: {"a": 1, "b": 2}',
        'Action:\nadd\nAction Input:\n{"a": 1,\n "b": 2}',
        'Action 1: **add**\r\nAction Input 1: {"a": 1, "b": 2}\r\n',
        '**Action: add**\n**Action Input: {"a": 1, "b": 2}**',
        'Action: add {"a": 1, "b": 2}',
        'Thought: before my final answer: a sum.\nAction: add\nAction Input: {"a": 1, "b": 2}',
        'Action: add\nInput: {"a": 1, "b": 2}\nFinal Answer: 4',
        'Action: add (to sum them)\nAction Input: {"a": 1, "b": 2}',
        '```json\n{"action": "add", "action_input": {"a": 1, "b": 2}}\n```',
    ],
)
def test_fault_2_decorated_keywords_cost_no_extra_call(reply):
    calls, _, llm = read(reply)
    assert calls == [("add", 1, 2)]
    assert len(llm.requests) == 2


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("```\nThought: done\nFinal Answer: 42\n```", "42"),
        ("**Final Answer: 42**", "42"),
        ("**Final Answer**: **42** it is", "**42** it is"),
        ("Thought: I know. Final Answer: 42", "42"),
        ("Thought: I now know the final answer: it is 42.\nFinal Answer: 42", "42"),
        ("Log\nObservation: a leak\nAction: mend it", "Log\nObservation: a leak\nAction: mend it"),
        ("Recommended action: sell.", "Recommended action: sell."),
        ("Minutes\nAction: call the roofer", "Minutes\nAction: call the roofer"),
        ('{"note": "see Final Answer: none"}', '{"note": "see Final Answer: none"}'),
        ("Run:\n```sh\nls\n```", "Run:\n```sh\nls\n```"),
        ("Use:\n```xml\n<think>plan</think>\n```", "Use:\n```xml\n<think>plan</think>\n```"),
        ("It opens with\n```\n<think>\n```", "It opens with\n```\n<think>\n```"),
        ("Models write `<think>` first.", "Models write `<think>` first."),
        ("Wrap calls in <tool_call> tags.", "Wrap calls in <tool_call> tags."),
    ],
)
def test_fault_2_answers_come_through_whole(reply, answer):
    calls, result, _ = read(reply)
    assert (calls, result.raw) == ([], answer)


def test_a_model_that_was_not_asked_for_react_keeps_its_essay():
    essay = "First add them.\nFinal answer: 4"
    assert crew_of([essay]).kickoff().raw == essay
    assert crew_of(["Action: buy milk"]).kickoff().raw == "Action: buy milk"
    assert crew_of(["Thought: easy\nFinal Answer: 4"]).kickoff().raw == "4"


@both_modes
@pytest.mark.parametrize(
    "reply",
    [
        '<think>Action: add\nAction Input: {"a": 1, "b": 1}</think>\nIt is 4.',
        '<THINKING><tool_call>{"name": "add", "arguments": {"a":1,"b":1}}</THINKING>It is 4.',
        "Final Answer: 5? No.\n</think>\n\nIt is 4.",
        'Is it 5" or `4?</think>It is 4.',
        "A draft:\n```\n5\n</think>It is 4.",
    ],
)
def test_fault_3_thinking_is_neither_acted_on_nor_shown(reply, native):
    calls, result, _ = read(reply, native)
    assert (calls, result.raw) == ([], "It is 4.")


@both_modes
def test_fault_3_unclosed_thinking_is_asked_again(native):
    _, result, llm = read("<think>Final Answer: maybe 5", native)
    assert result.raw == "second"
    assert "maybe 5" not in llm.requests[1].text


@both_modes
@pytest.mark.parametrize("none", ["None", "N/A", "none needed", ""])
def test_fault_4_action_none_never_leaks_the_thought(none, native):
    assert read(f"Thought: hmm\nAction: {none}\nFinal Answer: 6", native)[1].raw == "6"
    assert read(f"Thought: hmm\nAction: {none}", native)[1].raw == "second"


@both_modes
@pytest.mark.parametrize(
    "arguments",
    [
        "{'a': 1, 'b': 2}",
        "{a: 1, b: 2, /* done */}",
        '"{\\"a\\": 1, \\"b\\": 2}"',
        "a=1, b=2",
        "add(1, 2)",
        "a: 1\nb: 2",
        '[{"a": 1, "b": 2}]',
        '{"type": "object", "properties": {"a": 1, "b": 2}}',
        '{"arguments": {"a": "1", "b": 2.0}}',
        '{"a": {"type": "integer", "value": 1}, "b": {"description": 2, "type": "int"}}',
    ],
)
def test_fault_5_wrapped_arguments_are_unwrapped(arguments, native):
    reply = ToolCall("add", arguments) if native else f"Action: add\nAction Input: {arguments}"
    assert read(reply, native)[0] == [("add", 1, 2)]


@pytest.mark.parametrize("text", ["1.10", "null island", "it's 5 o'clock", '"a" or "b"', "x=1"])
def test_fault_5_a_bare_string_stays_as_written(text):
    assert read(f"Action: search\nAction Input: {text}")[0] == [("search", text, 5)]


def test_fault_5_an_echo_of_the_schema_is_not_a_value():
    ran = []

    @tool
    def find(query: str) -> str:
        """Find things.

        Args:
            query: What to look for.
        """
        ran.append(query)

    schema = find.spec.parameters
    echoes = [schema, schema["properties"], {"query": {"description": "What to look for."}}]
    result = crew_of([*(ToolCall("find", each) for each in echoes), "done"], [find]).kickoff()
    assert ran == []
    assert [trace.failed for trace in result.tool_traces] == [True] * 3


def test_fault_5_a_parameter_named_like_a_wrapper_is_left_alone():
    @tool
    def store(properties: dict[str, int]) -> str:
        return repr(properties)

    result = crew_of([ToolCall("store", {"properties": {"a": 1}}), "ok"], [store]).kickoff()
    assert result.tool_traces[0].output == "{'a': 1}"


@both_modes
@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call> It is 9.',
        '<tool_call>[{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}"}]',
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1, "b": 2}}]',
        '{"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}',
        '{"name": "add", "parameters": {"a": 1, "b": 2}}',
        '{"tool_calls": [{"name": "add", "arguments": {"a": 1, "b": 2}}]}',
        "On it.\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n"
        "<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n"
        "<arg_key>b</arg_key><arg_value>2</arg_value>\n</tool_call>",
        '<function=add>{"a": 1, "b": 2}</function>',
        '[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}',
        "<tool_call>add(a=1, b=2)</tool_call>",
        'Action: add\nAction Input: {"a": 1, "b": 2}',
    ],
)
def test_fault_6_a_call_written_as_text_runs(reply, native):
    calls, result, _ = read(reply, native)
    assert (calls, result.raw) == ([("add", 1, 2)], "second")


@pytest.mark.parametrize(
    ("opening", "call"),
    [
        ("", '<tool_call>{"name": "add", "arguments": {"a": N, "b": 1}}</tool_call>\n'),
        ("", '{"name": "add", "arguments": {"a": N, "b": 1}}\n'),
        ("", '[TOOL_CALLS]add[ARGS]{"a": N, "b": 1}'),
        ("", '<tool_call>\n<function=add>{"a": N, "b": 1}</function>\n</tool_call>\n'),
        (
            "<function_calls>\n",
            '<invoke name="add">\n<parameter name="a">N</parameter>\n'
            '<parameter name="b">1</parameter>\n</invoke>\n',
        ),
    ],
)
def test_fault_6_several_calls_all_run(opening, call):
    reply = opening + call.replace("N,", "1,").replace(">N", ">1")
    reply += call.replace("N,", "2,").replace(">N", ">2")
    assert read(reply, True)[0] == [("add", 1, 1), ("add", 2, 1)]


@pytest.mark.parametrize(
    "reply",
    [
        "<tool_call>search everything for lamps</tool_call>",
        "<function=search><parameter=query>lamps<parameter=limit>2</parameter></function>",
        "<function=search><parameter=query>lamps</parameter><parameter=limit>2</function>",
    ],
)
def test_fault_6_a_garbled_call_is_neither_run_nor_the_answer(reply):
    calls, result, _ = read(reply, True)
    assert (calls, result.raw) == ([], "second")


@pytest.mark.parametrize(
    "reply",
    [
        'Action: search\nAction Input: {"query": "half a wor',
        Reply("Action: search\nAction Input: half a wor", finish_reason="length"),
        '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}',
        "<tool_call><function=search><parameter=query>lamps</parameter>",
        Reply(tool_calls=[ToolCall("add", '{"a": 1, "b": 2')], finish_reason="length"),
    ],
)
def test_fault_7_a_cut_off_call_runs_nothing_and_the_model_is_told(reply):
    calls, _, llm = read(reply)
    assert calls == []
    assert "cut off" in last_told(llm)


def test_fault_7_cut_off_json_is_never_completed_or_mined():
    with pytest.raises(OutputError, match="cut off"):
        read_json('Like {"id": 1}: {"items": [{"id": 2}, {"id"', {"type": "object"})
    with pytest.raises(OutputError, match="not valid"):
        read_json('{"a": oops, "inner": {"id": 2}}', {"type": "object"})


def test_fault_8_the_example_uses_a_real_tool_and_a_copy_of_it_runs_nothing():
    system = read("hello")[2].requests[0].messages[0].content
    example = system[system.index("Action: ") :].split("\n(")[0]
    assert example.startswith('Action: search\nAction Input: {"query"')
    assert read(example)[0] == []
    assert read('Action: search\nAction Input: {"query": "<string>"}')[0] == []


@pytest.mark.parametrize(
    ("reply", "output_type", "value"),
    [
        ("See [1] and {x}.\n[1, 2, 3]\n", list[str] | None, None),
        ('Say {"a": 0}, or rather:\n```json\n{"a": 1}\n```', dict[str, int], {"a": 1}),
        ('{"names": ["a", "b"]}', list[str], ["a", "b"]),
        ("12", int, 12),
        ('{"error": 404}', int, None),
        ("```json\ntrue\n```", bool, True),
        ('{"pattern": "\\d+\\n"}', dict[str, str], {"pattern": "\\d+\n"}),
        ("Sorry, I cannot.", list[str], None),
        ('{"a": 1} or {"a": 2}', dict[str, int], None),
        ('{"a": NaN}', dict[str, float], None),
        ("[" * 5000, list, None),
    ],
)
def test_json_is_taken_only_where_there_is_one_reading(reply, output_type, value):
    if value is None:
        with pytest.raises(OutputError):
            read_json(reply, output_type)
    else:
        assert read_json(reply, output_type) == value


def random_json(rng, depth=0):
    text = "".join(rng.choices("ab \"'\\\n{}[],:#/é🍁", k=rng.randrange(8)))
    if depth > 3 or (depth and rng.random() < 0.5):
        return rng.choice([text, rng.randint(-99, 99), rng.random() * 1e20, True, False, None])
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"{text}{n}": item for n, item in enumerate(items)}


def test_property_json_and_python_literals_parse_and_no_prefix_of_them_does():
    rng = random.Random(2)
    for _ in range(300):
        value = random_json(rng)
        for text in (json.dumps(value), json.dumps(value, indent=1), repr(value)):
            assert loose_json.parse(text) == value
            with pytest.raises(loose_json.NotJSON):
                loose_json.parse(text[: rng.randrange(len(text))])


@pytest.mark.slow
def test_property_no_reply_crashes_the_loop():
    rng = random.Random(3)
    pieces = [
        *("Action:", "Action Input:", "Final Answer:", "Thought:", "Observation:", "add", "search"),
        *(
            "<think>",
            "</think>",
            "<tool_call>",
            "```",
            "**",
            '"name"',
            '"arguments"',
            "a=1",
            "None",
        ),
        *"{}[]()\"':,\n \\1\ud800",
    ]
    for _ in range(600):
        reply = "".join(rng.choices(pieces, k=rng.randrange(1, 14)))
        _, result, _ = read(reply, native=rng.random() < 0.5)
        assert result.raw.strip()


def test_a_fenced_null_is_an_answer_where_the_type_allows_it():
    assert read_json("```json\nnull\n```", list[int] | None) is None


@pytest.mark.slow
@pytest.mark.parametrize("start", ["a", "query: a"])
def test_a_model_that_runs_on_in_blanks_does_not_stall_the_reader(start):
    text = "a" + " " * 300_000 + "b"
    assert read(f"Action: search\nAction Input: {start}{text[1:]}")[0][0][1] == text


@pytest.mark.parametrize(
    "said", ['[search(query="x")]', 'search(query="x")', '```tool_code\nsearch(query="x")\n```']
)
def test_a_reply_that_is_only_a_python_call_runs_the_tool(said):
    tools, calls = spied_tools()
    assert crew_of([said, "Done."], tools).kickoff().raw == "Done."
    assert calls == [("search", "x", 5)]


def test_a_bare_call_that_was_cut_off_is_no_answer():
    tools, calls = spied_tools()
    crew = crew_of(['{"name": "search", "arguments": {"query": "x', "Done."], tools)
    assert (crew.kickoff().raw, calls) == ("Done.", [])


@pytest.mark.parametrize(
    "said",
    [
        'Qwen writes:\n```\n<tool_call>{"name": "f", "arguments": {}}</tool_call>\n```',
        'search(query="x") is how you would call it.',
    ],
)
def test_an_answer_may_show_a_call(said):
    assert crew_of([said], spied_tools()[0]).kickoff().raw == said


def test_a_direct_call_that_is_refused_raises():
    with pytest.raises(ModelError, match="Not that"):
        MockLLM([Reply(reasoning="Not that.", finish_reason="refusal")]).call("Go.")
