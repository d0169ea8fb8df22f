"""What differs from run to run: instructions, enabled tools, the model, and the tools' state."""

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Conversation,
    Crew,
    CrewError,
    Flow,
    ModelError,
    Task,
    ToolContext,
    ToolError,
    tool,
)
from crewai_py.flow import start
from crewai_py.testing import MockLLM, ToolCall
from crewai_py.tools import FileReadTool, FileWriteTool
from tests.support.crews import both_modes, crew_of


def test_instructions_are_a_text_or_a_function_of_the_context():
    async def for_user(context):
        return f"Speak to {context.deps} of {{braces}}."

    llm = MockLLM(lambda request: request.messages[0].content)
    answers = [Agent("Host", llm=llm, instructions=for_user).kickoff("Hi.", deps=x) for x in "AB"]
    assert [each.raw for each in answers] == [
        f"You are Host.\n\nSpeak to {name} of {{braces}}." for name in "AB"
    ]
    text = Agent("Host", llm=llm, instructions="Speak {language}.")
    assert text.kickoff("Hi.", inputs={"language": "Dutch"}).raw.endswith("\n\nSpeak Dutch.")
    with pytest.raises(ConfigError, match="returned a list"):
        Agent("Host", llm=llm, instructions=lambda context: ["Hi."]).kickoff("Hi.")


def test_a_resume_has_the_instructions_that_the_run_began_with(journal):
    llm, days = MockLLM([ModelError("Down."), "Done."]), iter(["Monday", "Tuesday"])
    agent = Agent("Host", llm=llm, instructions=lambda context: next(days))
    with pytest.raises(ModelError):
        agent.kickoff("Hi.", run_id="r", journal=journal)
    agent.kickoff("Hi.", run_id="r", journal=journal)
    assert llm.requests[1] == llm.requests[0]


def log_in(context: ToolContext) -> str:
    context.state["user"] = "ann"
    return "Welcome."


@both_modes
def test_a_tool_is_offered_and_run_only_while_it_is_enabled(native):
    ran = []
    wipe = tool(lambda: ran.append(1), name="wipe", enabled=lambda context: "user" in context.state)
    llm = MockLLM([ToolCall("wipe"), ToolCall("log_in"), ToolCall("wipe"), "Done."], native)
    result = crew_of(llm, [log_in, wipe]).kickoff()
    assert (result.tool_traces[0].output, ran) == (
        "There is no tool named 'wipe'. The tools are: log_in.",
        [1],
    )
    shown = [f"{each.messages[0].content}{each.tools}" for each in llm.requests]
    assert ["wipe" in each for each in shown] == [False, False, True, True]


def test_with_no_tool_enabled_the_model_is_told_of_none():
    llm = MockLLM(["Hello."], True)
    wipe = tool(lambda: None, name="wipe", enabled=lambda context: context.deps == "admin")
    crew_of(llm, [wipe, tool(log_in, enabled=False)]).kickoff(deps="guest")
    assert (llm.requests[0].tools, llm.requests[0].tool_choice) == ([], "auto")
    with pytest.raises(CrewError, match="'wipe' cannot be offered"):
        crew_of(llm, [tool(wipe, enabled=lambda context: context.deps.role)]).kickoff()


def test_a_kickoffs_model_serves_all_its_agents_and_that_run_alone():
    own, given = MockLLM(lambda _: "own"), MockLLM(lambda _: "given")
    crew = Crew([Agent("A", llm=own), Agent("B")], [Task("1"), Task("2")], llm=own)
    assert [each.raw for each in crew.kickoff(llm=given).tasks_output] == ["given"] * 2
    assert [row.raw for row in crew.kickoff_for_each([{}, {}], llm=given)] == ["given"] * 2
    assert crew.kickoff().raw == "own"
    assert Agent("With no model").kickoff("Hi.", llm=given).raw == "given"
    assert crew.chat(llm=given).send("Hi.").raw == "given"
    with pytest.raises(ConfigError, match=r"kickoff\(llm=\)"):
        crew.kickoff(llm=42)


def test_it_reaches_a_flows_crews_and_a_sub_agent_but_not_a_tools_own_crew():
    inner = Agent("Inner", llm=MockLLM(lambda _: "own"))

    class Asks(Flow):
        @start()
        def ask(self):
            return inner.kickoff("Hi.").raw

    assert Asks().kickoff(llm=MockLLM(["given"])) == "given"
    private = tool(lambda: inner.kickoff("Hi.").raw, name="private")
    calls = [ToolCall("ask_inner", {"request": "Hi."}), ToolCall("private")]
    result = crew_of([], [inner.as_tool(), private]).kickoff(
        llm=MockLLM([calls, "given", "."], True)
    )
    assert [trace.output for trace in result.tool_traces] == ["given", "own"]


# State


def cart(context: ToolContext, add: str = "", clear: bool = False) -> list[str]:
    context.state.setdefault("cart", []).append(add)
    if add == "poison":
        raise ToolError("No.")
    return context.state.pop("cart") if clear else context.state["cart"]


def adding(*items):
    return [ToolCall("cart", {"add": item}) for item in items]


def outputs(result):
    return [trace.output for trace in result.tool_traces]


def test_state_lasts_for_a_task_and_a_failed_call_changes_nothing():
    clear = ToolCall("cart", {"add": "c", "clear": True})
    script = [adding("a", "poison", "b"), clear, *adding("d"), "One.", *adding("e"), "Two."]
    agent = Agent("Clerk", llm=MockLLM(script, True), tools=[cart])
    checked = Task("1", guardrail=lambda _, context: context.state == {"cart": ["d"]})
    result = Crew([agent], [checked, Task("2")]).kickoff()
    assert outputs(result) == ['["a"]', "No.", '["a", "b"]', '["a", "b", "c"]', '["d"]', '["e"]']


def test_state_survives_a_resume(journal):
    with pytest.raises(ModelError):
        crew_of([*adding("a", "b"), ModelError("Down.")], [cart]).kickoff(
            run_id="r", journal=journal
        )
    result = crew_of([*adding("c"), "Done."], [cart]).kickoff(run_id="r", journal=journal)
    assert outputs(result)[-1] == '["a", "b", "c"]'


@pytest.mark.slow
@pytest.mark.parametrize("id", [None, "c"])
def test_state_goes_on_through_handoffs_failed_turns_and_checkpoints(id, journal):
    long, hand_off = "word " * 300, ToolCall("transfer_to_other")
    script = [*adding("a"), hand_off, *adding("b"), long, *adding("c"), ModelError("Down.")]
    llm = MockLLM([*script, *[long] * 8, *adding("d"), "Done."], True, context_window=2500)
    agent = Agent("Clerk", llm=llm, tools=[cart], handoffs=[Agent("Other", tools=[cart])])
    chat = Conversation(agent, id=id, journal=journal if id else None)
    chat.send("One.")
    with pytest.raises(ModelError):
        chat.send("Two.")
    *_, last = [chat.send(f"More {number}.") for number in range(9)]
    assert "left out" in llm.requests[-1].text
    assert (outputs(last), last.tasks_output[0].agent) == (['["a", "b", "c", "d"]'], "Other")


def test_state_goes_on_under_a_manager():
    llm = MockLLM([*adding("a"), "One.", *adding("b"), "Two."], True)
    managed = {"process": "hierarchical", "manager_llm": llm, "max_reviews": 0}
    chat = Conversation(Crew([Agent("Clerk", llm=llm, tools=[cart])], [Task("Help.")], **managed))
    assert [outputs(chat.send(text)) for text in "12"] == [['["a"]'], ['["a", "b"]']]


def test_calls_side_by_side_lose_no_change():
    @tool(parallel=True)
    def put(context: ToolContext, key: str) -> list[str]:
        context.state[key] = context.state.get(key, 0) + 1
        return sorted(context.state)

    def putting(keys):
        return [ToolCall("put", {"key": key}) for key in keys]

    result = crew_of([putting("ab"), putting("c"), "Done."], [put]).kickoff()
    assert outputs(result) == ['["a"]', '["b"]', '["a", "b", "c"]']
    with pytest.raises(ConfigError, match=r"both changed context.state\['a'\]"):
        crew_of([putting("aa")], [put]).kickoff()


@pytest.mark.parametrize("value", [object(), "x" * 1_000_001], ids=["object", "large"])
def test_state_that_cannot_be_kept_is_an_error_and_the_tool_is_not_run_again(value, journal):
    ran = []

    def keep(context: ToolContext):
        ran.append(1)
        context.state["it"] = value

    with pytest.raises(ConfigError, match=r"'keep' has run, but its context.state cannot be kept"):
        crew_of([ToolCall("keep")], [keep]).kickoff(run_id="r", journal=journal)
    crew_of(["Done."], [keep]).kickoff(run_id="r", journal=journal)
    assert ran == [1]


def test_a_unit_test_gives_a_tool_its_state():
    context = ToolContext(state={"cart": ["a"]})
    cart(context, "b")
    assert context.state == {"cart": ["a", "b"]}


def test_edit_test_edit_test_is_work_and_a_plain_repeat_is_still_pointed_out():
    test = tool(lambda: "1 failed", name="test")
    look = tool(lambda: "The code.", name="look", idempotent=True, parallel=True)
    edit = tool(lambda: "Edited.", name="edit")
    names = ["edit", "test", "edit", "test", "look", "test"]
    llm = MockLLM([*map(ToolCall, names), "Done."], True)
    crew_of(llm, [test, edit, look]).kickoff()
    told = [each.content for each in llm.requests[-1].messages if each.answers]
    assert ["already made" in each for each in told] == [False] * 5 + [True]


def test_a_crews_cache_gives_no_stale_file(tmp_path):
    (tmp_path / "a").write_text("old")
    read = ToolCall("file_read", {"path": "a"})
    write = ToolCall("file_write", {"path": "a", "content": "new"})
    tools = [FileReadTool(tmp_path), FileWriteTool(tmp_path, overwrite=True)]
    assert outputs(crew_of([read, write, read, "Done."], tools, cache=True).kickoff())[-1] == "new"
