"""A resume gives each recorded effect back to the same work, or stops before any new one."""

import asyncio
import contextlib
import contextvars
import itertools
import multiprocessing
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Conversation,
    Crew,
    Flow,
    LimitExceeded,
    Limits,
    ModelError,
    Process,
    Prompts,
    RunDiverged,
    RunPaused,
    Task,
    ToolContext,
    tool,
)
from crewai_py.flow import listen, start
from crewai_py.testing import MockLLM, ToolCall


class Shop:
    """Its clerks charge for the order that they are told of, and then ship it once approved."""

    def __init__(self, journal):
        self.journal, self.effects, self.notes = journal, [], itertools.count()
        self.charge = self.effect("charge")
        self.ship = self.effect("ship", requires_approval=True)

    def effect(self, name, **options):
        def run(context: ToolContext, order: str, note: str = "") -> str:
            self.effects.append(" ".join(filter(None, [name, order, context.owner])))
            return f"<{self.effects[-1]}>"

        return tool(run, name=name, description="Do it.", **options)

    def reply(self, request):
        turn = itertools.takewhile(lambda each: each.role != "user", reversed(request.messages))
        results = [each.content for each in turn if each.role == "tool"][::-1]
        if len(results) == len(request.tools):
            return "".join(results) or "Nothing to do."
        order = re.search(r"[A-Z]\d", request.text)[0]
        note = f"As a model words it, {next(self.notes)}"
        return ToolCall(request.tools[len(results)].name, {"order": order, "note": note})

    def clerk(self, role="Clerk", tools=None, model="mock", **keywords):
        tools = [self.charge, self.ship] if tools is None else tools
        llm = MockLLM(self.reply, native_tools=True, model=model)
        return Agent(role, llm=llm, tools=tools, **keywords)

    def crew(self, text="Settle {order}.", name="", clerk=None):
        return Crew([clerk or self.clerk()], [Task(text, name="settle")], name=name)

    def attempt(self, program):
        """Its result; or None if it pauses, with every request approved."""
        try:
            return program.kickoff(run_id="r", journal=self.journal)
        except RunPaused as pause:
            for request in pause.pending:
                self.journal.decide(request.run_id, request, approve=True)
        return None

    def finish(self, program):
        return next(filter(None, (self.attempt(program) for _ in range(9))))

    def diverges(self, program, match):
        """Twice, since a server tries again; with no new effect, and the run left waiting."""
        before = list(self.effects)
        for _ in range(2):
            with pytest.raises(RunDiverged, match=match) as caught:
                program.kickoff(run_id="r", journal=self.journal)
            assert re.search("Undo the change, fork the run .* or cancel", str(caught.value))
        assert (self.effects, self.journal.run("r").status) == (before, "paused")
        return caught.value


@pytest.fixture
def shop(journal):
    return Shop(journal)


def flow_of(*bodies, names="abc", **options):
    """Steps that start side by side. Each body gets the flow."""

    def step(body):
        async def awaiting(self):
            return await body(self)

        return start()(awaiting if asyncio.iscoroutinefunction(body) else lambda self: body(self))

    return type("Order", (Flow,), dict(zip(names, map(step, bodies), strict=False)))(**options)


REWORDINGS = [
    {"role": "Senior clerk"},
    {"goal": "Be quick", "backstory": "New here"},
    {"model": "other", "prompts": Prompts(system="You: {role}")},
]


@pytest.mark.slow
@pytest.mark.parametrize("edit", REWORDINGS)
@pytest.mark.parametrize("owner", [{}, {"owner": "ann"}])
@pytest.mark.parametrize("alone", [True, False])
def test_an_agent_in_a_step_may_be_reworded(shop, edit, owner, alone):
    def deploy(**edit):
        clerk = shop.clerk(**edit)
        who, asked = (clerk, "Settle A7.") if alone else (shop.crew(clerk=clerk), {"order": "A7"})
        return flow_of(lambda flow: who.kickoff(asked, **owner).raw)

    shop.attempt(deploy())
    assert "ship A7" in shop.finish(deploy(**edit))
    assert [effect.split()[0] for effect in shop.effects] == ["charge", "ship"]


def test_a_rewording_may_be_rolled_back_and_the_same_request_sent_twice(shop):
    def deploy(role):
        return flow_of(lambda flow: [shop.clerk(role).kickoff("A7").raw for _ in range(3)])

    for role in ("Clerk", "Cashier", "Clerk"):
        assert shop.attempt(deploy(role)) is None
    shop.finish(deploy("Teller"))
    assert shop.effects == ["charge A7", "ship A7"] * 3


def delegating(shop, *roles):
    def reply(request):
        if request.messages[-1].role == "tool":
            return request.messages[-1].content
        return ToolCall("delegate_to_coworker", {"coworker": roles[1], "request": "Settle A7."})

    lead = Agent("Lead", llm=MockLLM(reply, native_tools=True), allow_delegation=True)
    return Crew([lead, *map(shop.clerk, roles)], [Task("Settle it.", agent=lead)])


def managed(shop, *roles):
    script = {"assign": [roles[1]], "review": [{"approved": True}]}
    boss = Agent(f"Head of {roles[0]}", llm=MockLLM(script))
    keywords = {"process": Process.hierarchical, "manager_agent": boss}
    return Crew([*map(shop.clerk, roles)], [Task("Settle A7.")], **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("team", [delegating, managed])
@pytest.mark.parametrize("roles", [("Porter", "Teller"), ("Driver", "Teller"), ("Driver", "Clerk")])
def test_coworkers_and_their_manager_may_be_reworded(shop, team, roles):
    shop.attempt(team(shop, "Porter", "Clerk"))
    result = shop.finish(team(shop, *roles))
    assert result.raw == "<charge A7><ship A7>"
    assert (shop.effects, result.tool_traces[1].agent) == (["charge A7", "ship A7"], roles[1])


def test_a_coworker_who_has_gone_is_a_divergence(shop):
    shop.attempt(delegating(shop, "Porter", "Clerk"))
    crew = delegating(shop, "Porter", "Clerk")
    del crew.agents[2]
    shop.diverges(crew, "tool:charge#1 no longer happens")
    assert shop.finish(delegating(shop, "Porter", "Clerk")).raw == "<charge A7><ship A7>"


def settling(shop, name="billing", step="a", **inputs):
    crew = shop.crew(name=name)
    return flow_of(lambda flow: crew.kickoff({"order": "A7"} | inputs).raw, names=[step])


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        ({"name": "pay"}, "no longer reaches the crew or agent 'billing', and has .* 'pay' there"),
        ({"step": "b"}, "no longer reaches the step 'a', and has the step 'b' there"),
        ({"now": "12:01"}, "starts the crew or agent 'billing' with other inputs"),
        ({"order": "order A7, please"}, "with other inputs"),
    ],
)
def test_an_edit_that_loses_an_effect_diverges_until_it_is_undone(shop, edit, match):
    shop.attempt(settling(shop))
    assert shop.diverges(settling(shop, **edit), match).step.endswith("/tool:charge#1")
    assert shop.finish(settling(shop)) == "<charge A7><ship A7>"
    assert shop.effects == ["charge A7", "ship A7"]


def test_a_kickoff_that_is_removed_is_noticed_before_the_next_one_goes_on(shop):
    def deploy(*clerks):
        return flow_of(lambda flow: [each.kickoff("A7").raw for each in clerks] or "Done.")

    cashier, porter = shop.clerk("Cashier", [shop.charge]), shop.clerk("Porter", [shop.ship])
    shop.attempt(deploy(cashier, porter))
    shop.diverges(deploy(porter), "no longer reaches the crew or agent 'Cashier'")
    shop.diverges(deploy(), "no longer reaches the crew or agent 'Cashier'")
    assert shop.finish(deploy(cashier, porter)) == ["<charge A7>", "<ship A7>"]


def test_a_change_in_work_beside_an_approved_call_stops_that_call_too(shop):
    def deploy(name):
        porter, billing = shop.clerk(tools=[shop.ship]), shop.clerk(tools=[shop.charge])
        crew = shop.crew("Bill B2.", name, billing)
        return flow_of(
            lambda flow: porter.kickoff("A7").raw,
            lambda flow: [crew.kickoff().raw, flow.ask("Go on?", bool)],
        )

    shop.attempt(deploy("billing"))
    shop.diverges(deploy("payments"), "no longer reaches the crew or agent 'billing'")
    shop.finish(deploy("billing"))
    assert shop.effects == ["charge B2", "ship A7"]


@pytest.mark.parametrize("workers", [1, 8])
def test_a_reworded_task_stops_the_approved_call_of_the_task_beside_it(shop, workers):
    def deploy(text):
        tools = ([shop.ship], [shop.charge])
        tasks = [
            Task(x, tools=y, async_execution=True) for x, y in zip(("A7", text), tools, strict=True)
        ]
        return Crew([shop.clerk()], tasks, max_workers=workers)

    shop.attempt(deploy("Bill B2."))
    shop.diverges(deploy("Charge B2."), "'description' is not as recorded")
    shop.finish(deploy("Bill B2."))
    assert shop.effects == ["charge B2", "ship A7"]


def test_a_renamed_kickoff_callback_is_not_called_again(shop):
    def deploy(name):
        def reserve(inputs):
            shop.effects.append("reserve")

        crew, reserve.__name__ = shop.crew("Settle A7."), name
        crew.before_kickoff_callbacks = [reserve]
        return crew

    shop.attempt(deploy("reserve"))
    shop.diverges(deploy("hold"), "no longer reaches the callback 'reserve'")


def test_a_tool_that_has_run_is_not_held_for_an_approval_that_a_deploy_adds(shop):
    shop.attempt(shop.crew("Settle A7."))
    shop.charge = shop.effect("charge", requires_approval=True)
    assert shop.attempt(shop.crew("Settle A7.")).raw == "<charge A7><ship A7>"


def test_an_edit_that_fails_a_kickoff_does_not_set_off_its_fallback(shop):
    def deploy(max_iter):
        def settle(flow):
            try:
                return shop.clerk(tools=tools, max_iter=max_iter).kickoff("A7").raw
            except Exception:
                return shop.clerk("Stand-in", tools).kickoff("Retry A7").raw

        return flow_of(settle)

    tools = [shop.effect("reserve"), shop.charge, shop.ship]
    shop.attempt(deploy(9))
    shop.diverges(deploy(1), "tool:charge#1 no longer happens")
    shop.finish(deploy(9))
    assert shop.effects == ["reserve A7", "charge A7", "ship A7"]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["owner", "inputs"])
@pytest.mark.parametrize("orders", list(itertools.product(["ABC", "CBA", "BCA"], repeat=2)))
def test_kickoffs_may_come_in_any_order_and_each_keeps_its_own(shop, by, orders):
    def settle(who):
        if by == "owner":
            return shop.crew().kickoff({"order": "A7"}, owner=who).raw
        return shop.crew().kickoff({"order": f"{who}1", "currency": "EUR"}).raw

    def deploy(order):
        return flow_of(lambda flow: {who: settle(who) for who in order})

    for order in ("ABC", *orders):
        assert shop.attempt(deploy(order)) is None or order == orders[-1]
    what = {who: f"A7 {who}" if by == "owner" else f"{who}1" for who in "ABC"}
    assert shop.finish(deploy("CAB")) == {k: f"<charge {v}><ship {v}>" for k, v in what.items()}
    assert len(shop.effects) == len(set(shop.effects)) == 6


def test_an_owner_who_never_comes_back_is_noticed_when_the_step_ends(shop):
    def deploy(*owners):
        return flow_of(lambda flow: [shop.clerk().kickoff("A7", owner=x).raw for x in owners])

    shop.attempt(deploy("ann", "bob"))
    shop.attempt(deploy("bob"))
    with pytest.raises(RunDiverged, match="no longer reaches"):
        shop.attempt(deploy("bob"))
    shop.finish(deploy("ann", "bob"))
    assert len(shop.effects) == len(set(shop.effects)) == 4


def test_another_agent_that_took_a_place_as_a_rewording_is_found_out(shop):
    def deploy(*roles):
        return flow_of(lambda flow: [shop.clerk(role).kickoff("A7").raw for role in roles])

    shop.attempt(deploy("Clerk", "Auditor"))
    with pytest.raises(RunDiverged, match="is that of 'Clerk', but another agent came first"):
        shop.attempt(deploy("Auditor", "Clerk"))
    shop.finish(deploy("Clerk", "Auditor"))
    assert shop.effects == ["charge A7", "ship A7"] * 2


def test_gathered_kickoffs_resume_whichever_starts_first(shop):
    def deploy(delays):
        async def one(clerk, delay):
            await asyncio.sleep(delay)
            return (await clerk.kickoff_async("A7")).raw

        async def both(flow):
            return await asyncio.gather(*map(one, clerks, delays))

        return flow_of(both)

    clerks = [shop.clerk("Cashier", [shop.charge]), shop.clerk("Porter", [shop.ship])]
    shop.attempt(deploy([0, 0.05]))
    assert shop.finish(deploy([0.05, 0])) == ["<charge A7>", "<ship A7>"]


def test_a_row_that_failed_in_a_nested_batch_may_go_ahead_of_the_later_ones(shop):
    failures = [ModelError("Down.")]

    def reply(request):
        if failures:
            raise failures.pop()
        return "Paid." if "<" in request.text else ToolCall("charge", {"order": "the usual"})

    crew = shop.crew(clerk=Agent("Clerk", llm=MockLLM(reply, True), tools=[shop.charge]))

    def bill(flow):
        rows = crew.kickoff_for_each([{"order": 1}, {"order": 2}], concurrency=1)
        return flow.ask("Close?", bool) and [row.status for row in rows]

    assert shop.finish(flow_of(bill)) == ["completed"] * 2
    assert shop.effects == ["charge the usual"] * 2


def test_what_a_step_did_about_its_failure_need_not_happen_when_it_succeeds(shop):
    outages = [OSError("The database is away.")]

    def settle(flow):
        try:
            if outages:
                raise outages.pop()
        except OSError:
            shop.clerk("Pager", [shop.effect("page")]).kickoff("P1")
            raise
        return shop.clerk().kickoff("A7").raw

    with pytest.raises(OSError, match="away"):
        shop.attempt(flow_of(settle))
    shop.finish(flow_of(settle))
    assert shop.effects == ["page P1", "charge A7", "ship A7"]


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"id": "ann"}, {}], ids=["stored", "unstored"])
def test_a_conversations_turns_in_a_step_are_sent_once(shop, keywords):
    def deploy(second):
        def talk(flow):
            chat = Conversation(shop.clerk(), journal=shop.journal, **keywords)
            answers = [chat.send(text).raw for text in ("A7", second, second)]
            return flow.ask("Close?", bool) and [*answers, len(chat.messages)]

        return flow_of(talk)

    for _ in range(2):
        shop.attempt(deploy("Again."))
    shop.diverges(deploy("Once more."), "turn")
    assert shop.finish(deploy("Again."))[-1] == 6
    assert shop.effects == ["charge A7", "ship A7"] * 3


def test_a_loop_sends_the_same_message_in_each_of_its_passes(shop):
    class Reminders(Flow):
        @start()
        def first(self):
            Conversation(clerk, id="ann", journal=shop.journal).send("A7")

        @listen(first)
        def second(self):
            Conversation(clerk, id="ann", journal=shop.journal).send("A7")
            return self.ask("Close?", bool)

    clerk = shop.clerk(tools=[shop.charge])
    shop.finish(Reminders())
    assert shop.effects == ["charge A7"] * 2


def test_a_thread_pools_jobs_join_the_run_that_submitted_them_and_no_other(shop):
    clerk = shop.clerk(tools=[shop.charge])

    def bill(flow):
        answers = [each.raw for each in pool.map(clerk.kickoff, ["A1", "B2", "C3"])]
        return flow.ask("Close?", bool) and answers

    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            with contextlib.suppress(RunPaused):
                flow_of(bill).kickoff(run_id="r", journal=shop.journal, owner="ann")
        assert pool.submit(clerk.kickoff, "D4").result().raw == "<charge D4>"
    assert sorted(shop.effects) == ["charge A1 ann", "charge B2 ann", "charge C3 ann", "charge D4"]


def in_a_thread(function):
    def run():
        with contextlib.suppress(ConfigError):
            function()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return "Done."


def test_a_kickoff_in_a_plain_thread_of_a_journalled_step_is_refused(shop):
    clerk = shop.clerk(tools=[shop.charge])
    stray = flow_of(lambda flow: in_a_thread(lambda: clerk.kickoff("A7")))
    with pytest.raises(ConfigError, match=r"thread that 'a' started .*copy_context"):
        shop.attempt(stray)
    assert shop.effects == []

    def joined(flow):
        context = contextvars.copy_context()
        in_a_thread(lambda: context.run(clerk.kickoff, "A7"))
        in_a_thread(lambda: clerk.kickoff("B2", run_id="own", journal=shop.journal))
        return flow.ask("Close?", bool)

    shop.finish(flow_of(joined))
    assert shop.effects == ["charge A7", "charge B2"]


def whose_job():
    def owner(context: ToolContext) -> str:
        """Who it is for."""
        return f"{context.owner} {context.deps}"

    llm = MockLLM([ToolCall("owner", {}), "Done."])
    return Agent("Clerk", llm=llm, tools=[owner]).kickoff("Who?").tool_traces[0].output


@pytest.mark.slow
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_worker_belongs_to_no_run(journal):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        flow = flow_of(lambda flow: pool.submit(whose_job).result(), journal=journal)
        seen = [flow.kickoff(owner=who, deps=f"session of {who}") for who in ("ann", "bob")]
    assert seen == ["None None"] * 2


@pytest.mark.slow  # It waits three seconds for a kickoff that never comes.
def test_no_owner_goes_ahead_under_an_edit_that_stops_the_one_beside_it(shop):
    def deploy(name, owners):
        async def bill(flow):
            crew = shop.crew(name=name)
            runs = (crew.kickoff_async({"order": "A7"}, owner=who) for who in owners)
            return [each.raw for each in await asyncio.gather(*runs)]

        return flow_of(bill)

    shop.attempt(deploy("billing", ["ann"]))
    with pytest.raises(RunDiverged):
        shop.attempt(deploy("payments", ["bob", "ann"]))
    assert shop.effects == ["charge A7 ann"]
    shop.finish(deploy("billing", ["bob", "ann"]))
    assert len(shop.effects) == len(set(shop.effects)) == 4


def test_an_agent_whose_tool_kicks_off_another_may_be_reworded(shop):
    @tool(idempotent=True)
    def billing(order: str, note: str) -> str:
        """Have the cashier do it."""
        return shop.clerk("Cashier", [shop.charge]).kickoff(order).raw

    def deploy(role):
        return flow_of(lambda flow: shop.clerk(role, [billing, shop.ship]).kickoff("A7").raw)

    shop.attempt(deploy("Clerk"))
    assert shop.finish(deploy("Teller")) == "<charge A7><ship A7>"
    assert shop.effects == ["charge A7", "ship A7"]


def test_one_resume_retries_all_the_jobs_of_a_pool_that_an_outage_failed(shop):
    def mail(flow):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(submitted.wait)
            jobs = [pool.submit(writer.kickoff, who) for who in "ABC"]
            submitted.set()
        return [job.result().raw for job in jobs]

    submitted = threading.Event()
    writer = Agent("Writer", llm=MockLLM([ModelError("Down.")] * 3 + ["Sent."] * 3))
    with pytest.raises(ModelError):
        shop.attempt(flow_of(mail))
    assert shop.attempt(flow_of(mail)) == ["Sent."] * 3


def test_a_tools_pool_joins_a_run_that_has_no_journal_too(shop):
    def fan_out(order: str, note: str) -> str:
        """Have the cashier do it."""
        with ThreadPoolExecutor() as pool:
            return pool.submit(shop.clerk(tools=[shop.charge]).kickoff, order).result().raw

    assert shop.clerk(tools=[fan_out]).kickoff("A7", owner="ann").raw == "<charge A7 ann>"


def test_a_time_in_the_inputs_that_reaches_the_tool_does_not_make_it_another_order(shop):
    def deploy(now):
        llm = MockLLM([ToolCall("charge", {"order": "A7", "note": now}), "Paid."])
        clerk = Agent("Clerk", llm=llm, tools=[shop.charge])
        return flow_of(lambda flow: [clerk.kickoff(f"A7, at {now}"), flow.ask("Ship it?", bool)])

    shop.attempt(deploy("12:00"))
    shop.diverges(deploy("12:05"), "with other inputs")


def billing_in_a_tool(shop, name, idempotent):
    """Its first task pauses in a crew inside a tool, and its second for an approval."""
    inner = shop.crew("Charge B2.", name, shop.clerk(tools=[shop.charge]))
    inner.tasks[0].human_input = True

    @tool(idempotent=idempotent)
    def billing(order: str, note: str) -> str:
        """Have another crew do it."""
        return inner.kickoff().raw

    tasks = [Task("A7", tools=[each], async_execution=True) for each in (billing, shop.ship)]
    return Crew([shop.clerk()], tasks)


def test_a_change_inside_a_tool_that_runs_again_stops_the_call_beside_it(shop):
    shop.attempt(billing_in_a_tool(shop, "billing", idempotent=True))
    shop.diverges(billing_in_a_tool(shop, "payments", idempotent=True), "'billing'")
    shop.finish(billing_in_a_tool(shop, "billing", idempotent=True))
    assert shop.effects == ["charge B2", "ship A7"]


@pytest.mark.slow
@pytest.mark.parametrize("decision", [{"approve": True}, {"approve": False}, {"result": "Paid."}])
def test_the_effects_inside_a_call_in_doubt_are_replayed_or_left_as_a_person_says(shop, decision):
    crew = billing_in_a_tool(shop, "billing", idempotent=False)
    crew.tasks = [*crew.tasks, Task("A7", tools=[], human_input=True)]
    shop.attempt(crew)
    with pytest.raises(RunPaused) as pause:
        crew.kickoff(run_id="r", journal=shop.journal)
    [doubt] = pause.value.pending
    shop.journal.decide("r", doubt, **decision)
    shop.finish(crew)
    assert (doubt.kind, shop.effects) == ("in_doubt", ["charge B2", "ship A7"])


def test_a_conversation_that_a_run_makes_is_its_owners(journal):
    host = Agent("Host", llm=MockLLM(lambda request: request.text))

    def heard(owner, text):
        flow = flow_of(lambda flow: Conversation(host, id="help", journal=journal).send(text).raw)
        return flow.kickoff(owner=owner, journal=journal)

    heard("ann", "My PIN is 4921.")
    assert "4921" not in heard("bob", "Hello.")
    assert "4921" in heard("ann", "Hello.")


def test_a_recorded_call_that_never_started_is_only_refused_once_its_tool_is_gone(shop):
    def deploy(name, *script, **keywords):
        clerk = Agent("Clerk", llm=MockLLM(list(script)), tools=[shop.effect(name)])
        return Crew([clerk], [Task("Settle A7.")], **keywords)

    stopped = deploy("bill", ToolCall("bill", {"order": "A7"}), limits=Limits(tool_calls=0))
    with pytest.raises(LimitExceeded):
        shop.attempt(stopped)
    assert shop.attempt(deploy("charge", ToolCall("charge", {"order": "A7"}), "Ok.")).raw == "Ok."
    assert shop.effects == ["charge A7"]


def test_a_call_that_was_refused_stays_so_when_a_deploy_brings_its_tool(shop):
    def deploy(*tools):
        llm = MockLLM([ToolCall("charge", {"order": "A7"}), "I could not charge it."])
        return Crew([Agent("Clerk", llm=llm, tools=tools)], [Task("A7", human_input=True)])

    shop.attempt(deploy(shop.ship))
    assert (shop.finish(deploy(shop.charge)).raw, shop.effects) == ("I could not charge it.", [])


def test_an_outage_that_keeps_a_tool_from_its_recorded_effects_fails_the_run_for_now(shop):
    def deploy(*first):
        @tool(idempotent=True)
        def billing(order: str, note: str) -> str:
            """Have the cashier do it."""
            for agent in first:
                agent.kickoff("Greet.")
            return shop.clerk("Cashier").kickoff(order).raw

        return shop.crew("Settle A7.", clerk=shop.clerk(tools=[billing]))

    shop.attempt(deploy())
    with pytest.raises(ModelError, match="Down"):
        shop.attempt(deploy(Agent("Host", llm=MockLLM([ModelError("Down.")]))))
    assert shop.finish(deploy()).raw == "<charge A7><ship A7>"
    assert shop.effects == ["charge A7", "ship A7"]


@pytest.mark.slow
def test_an_approved_call_waits_for_a_kickoff_beside_it_that_starts_late(shop):
    def deploy(name, delays):
        async def one(owner, delay):
            await asyncio.sleep(delay)
            tools = [shop.effect(name), shop.ship] if owner == "ann" else [shop.ship]
            return (await shop.clerk(tools=tools).kickoff_async("A7", owner=owner)).raw

        async def both(flow):
            return await asyncio.gather(*map(one, ("ann", "bob"), delays))

        return flow_of(both)

    shop.attempt(deploy("charge", [0, 0]))
    shop.diverges(deploy("bill", [0.1, 0]), "'tool' is not as recorded")
    shop.finish(deploy("charge", [0.1, 0]))
    assert sorted(shop.effects) == ["charge A7 ann", "ship A7 ann", "ship A7 bob"]


def test_a_request_that_a_divergence_kept_from_being_shown_strands_no_run(shop):
    def deploy(*guardrails):
        script = ["A draft.", ToolCall("charge", {"order": "A7"}), ModelError("Down.")]
        llm = MockLLM(["Final."] if shop.effects else script, native_tools=True)
        task = Task("Settle.", guardrails=guardrails, human_input=True)
        return Crew([Agent("Clerk", llm=llm, tools=[shop.charge])], [task])

    def is_final(output):
        return output.raw == "Final."

    with pytest.raises(ModelError):
        shop.attempt(deploy(is_final))
    with pytest.raises(RunDiverged):
        shop.attempt(deploy())
    assert (shop.finish(deploy(is_final)).raw, shop.effects) == ("Final.", ["charge A7"])


@pytest.mark.slow
def test_a_waiting_turn_makes_no_effect_beside_a_step_that_diverges(shop):
    def deploy(text):
        def talk(flow):
            Conversation(shop.clerk(), id="ann", journal=shop.journal).send("B2")

        def settle(flow):
            time.sleep(0.05)
            shop.crew(text).kickoff({"order": "A7"})

        return flow_of(talk, settle)

    shop.attempt(deploy("Settle {order}."))
    for run in shop.journal.runs(status="paused"):
        for request in run.pending:
            shop.journal.decide(run.run_id, request, approve=True)
    shop.diverges(deploy("Close {order}."), "no longer happens")


def test_a_resumed_step_still_knows_what_its_conversations_failed_turn_did(shop):
    def note(context: ToolContext, order: str = "") -> str:
        return f"Noted {context.state.setdefault('order', order)}."

    calls = [
        ToolCall("note", {"order": "A7"}),
        ModelError("Down."),
        ToolCall("ship", {"order": "A7"}),
    ]
    llm = MockLLM([*calls, ToolCall("note"), "Done."], native_tools=True)

    def talk(flow):
        chat = Conversation(Agent("Clerk", llm=llm, tools=[note, shop.ship]))
        with contextlib.suppress(ModelError):
            chat.send("Note it.")
        return chat.send("Ship it.").raw

    shop.finish(flow_of(talk))
    assert llm.requests[-1].text.count("Noted A7.") == 2
