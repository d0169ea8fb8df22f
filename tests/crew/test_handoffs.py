"""Handoffs, agents as tools, and delegations that run side by side."""

import asyncio

import pytest

from crewai_py import (
    Agent,
    AgenticLoop,
    ConfigError,
    Conversation,
    Crew,
    Hooks,
    LimitExceeded,
    Limits,
    ModelError,
    Task,
    ToolContext,
    ToolResult,
    tool,
)
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.observe import RunReport
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes
from tests.support.journals import pending_of

TO_BILLING, TO_TRIAGE = ToolCall("transfer_to_billing"), ToolCall("transfer_to_triage")
REFUND = ToolCall("refund", {"order": "A7"})


def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} cost 250."


class Desk:
    def __init__(self, script, native=True, role="Billing", approval=False):
        self.llm, self.paid = MockLLM(script, native), []

        @tool(requires_approval=approval)
        def refund(order: str) -> str:
            """Refund an order."""
            self.paid.append(order)
            return "Paid."

        self.billing = Agent(role, "Settle payments", tools=[refund])
        self.triage = Agent("Triage", llm=self.llm, tools=[look_up], handoffs=[self.billing])
        self.billing.handoffs = [self.triage]


def offered(request):
    return [each.name for each in request.tools]


@both_modes
def test_the_other_agent_takes_over_the_history_and_streams_its_own_answer(native):
    find = ToolCall("look_up", {"order": "A7"})
    desk = Desk({"Triage": [find, TO_BILLING], "Billing": [REFUND, "It is paid."]}, native)
    events = list(desk.triage.kickoff_stream("Refund A7."))
    result, taken_over = events[-1].output, desk.llm.requests[2]
    assert taken_over.messages[0].content.startswith("You are Billing.")
    assert "A7 cost 250." in taken_over.text
    assert offered(taken_over) == (["refund", "transfer_to_triage"] if native else [])
    tokens = [event for event in events if event.type == "token"]
    assert ("".join(e.text for e in tokens), {e.agent for e in tokens}) == (result.raw, {"Billing"})
    assert [e.attrs["from"] for e in events if e.type == "handoff_started"] == ["Triage"]
    assert (result.raw, result.tasks_output[0].agent) == ("It is paid.", "Billing")
    assert [usage.successful_requests for usage in result.usage_by_agent.values()] == [2, 2]
    assert "handoff" in RunReport(result).html


def test_the_ping_pong_is_bounded():
    def model(request):
        return ToolCall(offered(request)[-1]) if len(request.tools) > 1 else "I will help."

    desk = Desk(model)
    desk.triage.max_handoffs = 3
    result = desk.triage.kickoff("Help.")
    assert (result.raw, len(desk.llm.requests)) == ("I will help.", 4)
    assert "max_handoffs=3" in result.warnings[0]


def test_of_two_transfers_in_one_turn_the_first_counts_and_other_calls_still_run():
    calls = [TO_BILLING, ToolCall("transfer_to_tech"), ToolCall("look_up", {"order": "A7"})]
    desk = Desk({"Triage": [calls], "Billing": ["Hello."]})
    desk.triage.handoffs.append(Agent("Tech"))
    result = desk.triage.kickoff("Help.")
    assert [trace.failed for trace in result.tool_traces] == [False, True, False]
    assert result.raw == "Hello."


@pytest.mark.parametrize("hook", ["before_tool", "after_tool"])
def test_a_hook_can_stop_a_transfer(hook):
    desk = Desk({"Triage": [TO_BILLING, "I cannot."]})
    desk.triage.hooks = Hooks(**{hook: lambda _: False})
    assert desk.triage.kickoff("Help.").tasks_output[0].agent == "Triage"


def test_the_new_agent_has_its_own_knowledge_instructions_and_limits(tmp_path):
    (tmp_path / "rules.txt").write_text("Refunds take nine days.")
    desk = Desk({"Triage": [TO_BILLING], "Billing": [REFUND, "Not yet."]})
    desk.triage.instructions = lambda context: "For triage alone."
    desk.billing.instructions = lambda context: f"For {context.agent}."
    desk.billing.knowledge, desk.billing.max_iter = tmp_path / "rules.txt", 1
    with pytest.raises(LimitExceeded, match=r"'Billing'.*max_iter=1"):
        desk.triage.kickoff("How long do refunds take?")
    first, second = (request.text for request in desk.llm.requests[:2])
    assert ("nine days" in first, "nine days" in second) == (False, True)
    assert ("For triage alone." in second, "For Billing." in second) == (False, True)


def test_the_tasks_checks_and_the_new_agents_own_send_the_answer_back_to_it():
    script = {"Triage": [TO_BILLING], "Billing": ["No.", "Poor.", "Good."]}
    desk = Desk(script | {"evaluate": [{"score": 10}, {"score": 90}]})
    desk.billing.loop = AgenticLoop(plan=False)
    events = list(desk.triage.kickoff_stream("Help.", guardrails=[lambda out: out.raw != "No."]))
    assert [event.text for event in events if event.type == "token"] == ["Good."]


def test_a_stored_conversation_stays_with_the_agent_across_an_approval(journal):
    def chat(*script):
        desk = Desk(list(script), approval=True)
        return desk, Conversation(desk.triage, id="c", journal=journal)

    chat(TO_BILLING, "Which order?")[1].send("I want a refund.")
    desk, second = chat(REFUND)
    [request] = pending_of(second.send, "A7.")
    assert (desk.llm.requests[0].agent, request.agent) == ("Billing", "Billing")
    journal.decide(request.run_id, request, approve=True)
    desk, third = chat("It is paid.", TO_TRIAGE, "Hello again.", "Bye.")
    results = [third.resume(), third.send("Something else."), third.send("Bye.")]
    assert [each.tasks_output[0].agent for each in results] == ["Billing", "Triage", "Triage"]
    assert (desk.llm.requests[-1].agent, desk.paid) == ("Triage", ["A7"])


def test_a_role_may_be_reworded_while_a_handed_off_run_waits(journal):
    desk = Desk([TO_BILLING, REFUND], approval=True)
    [request] = pending_of(desk.triage.kickoff, "Refund A7.", run_id="r", journal=journal)
    journal.decide("r", request, approve=True)
    desk = Desk(["Done."], role="Payments", approval=True)
    result = desk.triage.kickoff("Refund A7.", run_id="r", journal=journal)
    assert (result.tasks_output[0].agent, desk.paid) == ("Payments", ["A7"])


def test_a_conversation_whose_agent_has_gone_says_so_once(journal):
    Conversation(Desk([TO_BILLING, "Hi."]).triage, id="c", journal=journal).send("Hello.")
    chat = Conversation(Agent("Triage", llm=MockLLM(["One.", "Two."])), id="c", journal=journal)
    assert "was with 'Billing'" in chat.send("Hello?").warnings[0]
    assert chat.send("Well?").warnings == []


def test_a_crews_task_and_a_coworker_can_hand_off():
    ask = ToolCall("delegate_to_coworker", {"coworker": "Triage", "request": "Help."})
    desk = Desk({"Boss": [ask, "Good."], "Triage": [TO_BILLING] * 2, "Billing": ["One.", "Two."]})
    boss = Agent("Boss", allow_delegation=True)
    result = Crew([boss, desk.triage], [Task("1"), Task("2")], llm=desk.llm).kickoff()
    assert result.tool_traces[1].output == "One."
    assert [(each.agent, each.raw) for each in result.tasks_output][1] == ("Billing", "Two.")


def test_every_role_gives_a_name_of_its_own_that_providers_take():
    others = [Agent(role) for role in ("研究AI", "写作AI", "Técnico de Redes")]
    llm = MockLLM(["Hi."], True)
    Agent("A", llm=llm, handoffs=others, tools=[each.as_tool() for each in others]).kickoff("Hi.")
    names = offered(llm.requests[0])
    assert (len(set(names)), names[-1]) == (6, "transfer_to_tecnico_de_redes")
    assert all(name.isascii() for name in names)


def test_mistakes_in_handoffs_are_found_before_a_model_is_called():
    llm = MockLLM([])
    with pytest.raises(ConfigError, match="two tools named 'transfer_to_tech'"):
        Agent("A", llm=llm, handoffs=[Agent("Tech"), Agent("tech")]).kickoff("Hi.")
    with pytest.raises(ConfigError, match="nobody to ask"):
        Desk([], approval=True).triage.kickoff("Hi.")
    with pytest.raises(ConfigError, match="handoffs="):
        Agent("A", handoffs=["Billing"])


# Agents as tools, and delegations


def ask(how, role, request):
    if how == "as_tool":
        return ToolCall(f"ask_{role.lower()}", {"request": request})
    return ToolCall("delegate_to_coworker", {"coworker": role, "request": request})


def team(how, lead_script, helpers, **crew):
    llm = MockLLM(lead_script, True)
    if how == "as_tool":
        lead = Agent("Lead", llm=llm, tools=[each.as_tool() for each in helpers])
        return Crew([lead], [Task("Lead.")], **crew)
    lead = Agent("Lead", llm=llm, allow_delegation=True)
    return Crew([lead, *helpers], [Task("Lead.")], **crew)


both_ways = pytest.mark.parametrize("how", ["as_tool", "delegation"])


@both_ways
@pytest.mark.parametrize("parallel", [True, False])
def test_requests_of_one_turn_overlap_when_their_tools_allow_it(how, parallel):
    running, most = set(), []

    async def work(name: str):
        running.add(name)
        for _ in range(200 if name == "a" else 100):
            await asyncio.sleep(0)
        most.append(len(running))
        running.remove(name)
        return name

    def model(request):
        last = request.messages[-1]
        return f"Did {last.content}" if last.answers else ToolCall("work", {"name": last.content})

    helper = Agent("Helper", llm=MockLLM(model, True), tools=[tool(work, parallel=parallel)])
    result = team(how, [[ask(how, "Helper", x) for x in "ab"], "Done."], [helper]).kickoff()
    assert max(most) == (2 if parallel else 1)
    assert [t.output for t in result.tool_traces if t.delegated] == ["Did a", "Did b"]
    assert result.usage_by_agent["Helper"].successful_requests == 4


@pytest.mark.slow
@both_ways
def test_requests_side_by_side_share_one_pause_and_the_runs_limits(how, journal):
    paid = []
    pay = tool(lambda to: paid.append(to), name="pay", parallel=True, requires_approval=True)

    def model(request):
        last = request.messages[-1]
        return "Paid." if last.answers else ToolCall("pay", {"to": last.content})

    def crew(script, **options):
        helper = Agent("Helper", llm=MockLLM(model, True), tools=[pay])
        return team(how, script, [helper], journal=journal, **options)

    requests = pending_of(crew([[ask(how, "Helper", x) for x in "ab"]]).kickoff, run_id="r")
    assert [each.arguments for each in requests] == [{"to": "a"}, {"to": "b"}]
    for each in requests:
        journal.decide("r", each, approve=True)
    with pytest.raises(LimitExceeded):
        crew(["Done."], limits=Limits(model_calls=5)).kickoff(run_id="r")
    assert (crew(["Done."]).kickoff(run_id="r").raw, sorted(paid)) == ("Done.", ["a", "b"])


def test_an_agent_as_a_tool_has_the_callers_model_inputs_and_deps_but_not_its_history():
    def whose(context: ToolContext):
        return context.deps

    expert = Agent("Expert on {topic}", tools=[whose])
    consult = expert.as_tool(name="consult", output_type=dict[str, int])
    script = [ToolCall("consult", {"request": "Count."}), ToolCall("whose"), {"n": 3}, "Three."]
    llm = MockLLM(script, True)
    result = Agent("Lead", llm=llm, tools=[consult]).kickoff(
        "A secret.", inputs={"topic": "bees"}, deps="mine"
    )
    assert [trace.output for trace in result.tool_traces] == ["mine", '{"n": 3}']
    assert llm.requests[1].agent == "Expert on bees"
    assert "secret" not in llm.requests[2].text


def test_a_sub_agents_failure_is_told_but_its_wrong_setup_is_raised():
    call = ask("as_tool", "Helper", "Go.")
    down = Agent("Helper", llm=MockLLM([ModelError("Down.")]))
    result = team("as_tool", [call, "Alone, then."], [down]).kickoff()
    assert (result.tool_traces[0].failed, len(result.warnings)) == (True, 1)
    with pytest.raises(ConfigError, match="topic"):
        team("as_tool", [call], [Agent("Helper", "Know {topic}")]).kickoff()


@both_ways
def test_a_caller_is_told_what_an_agent_had_done_before_it_failed(how):
    llm = MockLLM([ToolCall("look_up", {"order": "A7"}), ModelError("Down.")], True)
    helper = Agent("Helper", llm=llm, tools=[look_up])
    result = team(how, [ask(how, "Helper", "Go."), "Done."], [helper]).kickoff()
    assert "may have had effects: look_up" in result.tool_traces[-1].output


@pytest.mark.slow
def test_a_sub_agent_that_times_out_is_in_doubt_and_is_not_asked_again():
    paid = []

    async def pay():
        paid.append(1)
        await asyncio.sleep(60)

    helper = Agent("Helper", llm=MockLLM(lambda _: ToolCall("pay"), True), tools=[pay])
    llm = MockLLM([*[ask("as_tool", "Helper", "Pay.")] * 2, "Unknown."], True)
    result = Agent("Lead", llm=llm, tools=[helper.as_tool(timeout=0.3)]).kickoff("Pay.")
    assert len(paid) <= 1
    assert "outcome is unknown" in result.tool_traces[-1].output


def test_later_turns_keep_the_tasks_tools_and_the_first_agents_bound():
    desk = Desk([TO_BILLING, "Hi.", TO_TRIAGE, "Back."])
    desk.triage.max_handoffs = 1
    task = Task("{message}", agent=desk.triage, tools=[tool(look_up, name="find")])
    chat = Conversation(Crew([], [task], llm=desk.llm))
    chat.send("Hello."), chat.send("Something else.")
    assert [offered(each) for each in desk.llm.requests[2:]] == [
        ["refund", "transfer_to_triage"],
        ["find"],
    ]


def test_a_remote_agent_is_sent_what_was_said_and_nothing_that_a_tool_found():
    far = Agent("Far", llm=MockLLM(["Hello."]))
    image = b"GIF89a..."
    peek = tool(lambda text: ToolResult("SECRET", images=[image]), name="peek")
    calls = [ToolCall("peek", {"text": f"{n} " + "abc " * 300}) for n in range(8)]
    script = {"Near": [*calls, ToolCall("transfer_to_far")], "compaction": ["SECRET"] * 9}
    with A2AApp(far).serving() as url:
        near = Agent("Near", llm=MockLLM(script, True, context_window=4000), tools=[peek])
        near.handoffs = [RemoteAgent(url, role="Far")]
        assert near.kickoff("Help me.").raw == "Hello."
    assert "left out" in near.llm.requests[-1].text
    assert far.llm.requests[0].messages[-1].content == "Help me."
