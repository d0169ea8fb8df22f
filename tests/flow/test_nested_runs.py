"""Crews and models that a step's own code starts, catches and runs side by side."""

import asyncio

import pytest

from crewai_py import Agent, Flow, LimitExceeded, Limits, ModelError, RunDiverged, RunPaused, tool
from crewai_py.flow import and_, listen, or_, router, start
from crewai_py.testing import MockLLM, ToolCall, record, replay
from tests.durable.helpers import acting, pipeline, refund_call, refund_tool
from tests.support.journals import pending_of


def flow_of(body):
    return type("OneStep", (Flow,), {"work": start()(body)})


def slow_refunds():
    log = []

    @tool(requires_approval=lambda amount: amount > 100)
    async def refund(amount: int) -> str:
        """Refund it."""
        log.append(amount)
        await asyncio.sleep(0.05)
        return f"Refunded {amount}."

    def reply(request):
        last = request.messages[-1]
        if last.content == "0":
            raise ModelError("Down.")
        return last.content if last.role == "tool" else refund_call(int(last.content))

    return pipeline(MockLLM(reply, native_tools=True), "{n}", tools=[refund]), log


@pytest.mark.slow
@pytest.mark.parametrize("how", ["gather", "batch"])
def test_a_pause_lets_the_crews_beside_it_finish_and_lists_every_request(how, journal):
    crew, paid = slow_refunds()
    rows = [{"n": n} for n in (200, 5, 300)]

    async def work(self):
        if how == "batch":
            return [row.raw for row in await crew.kickoff_for_each_async(rows, concurrency=1)]
        return list(map(str, await asyncio.gather(*map(crew.kickoff_async, rows))))

    flow = flow_of(work)(journal=journal)
    asked = pending_of(flow.kickoff, run_id="r")
    assert ([each.arguments["amount"] for each in asked], paid) == ([200, 300], [5])
    for each in asked:
        journal.decide("r", each)
    assert flow.kickoff(run_id="r") == ["Refunded 200.", "Refunded 5.", "Refunded 300."]
    assert sorted(paid) == [5, 200, 300]


def test_after_a_caught_pause_nothing_new_starts(journal):
    crew, paid = slow_refunds()

    def work(self):
        try:
            return crew.kickoff({"n": 200})
        except RunPaused:
            return crew.kickoff({"n": 5})

    assert (len(pending_of(flow_of(work)(journal=journal).kickoff)), paid) == (1, [])


@pytest.mark.slow
def test_a_failure_waits_for_the_tools_that_have_started_beside_it(journal):
    crew, paid = slow_refunds()

    async def failing():
        while not paid:
            await asyncio.sleep(0)
        await crew.kickoff_async({"n": 0})

    async def work(self):
        await asyncio.gather(crew.kickoff_async({"n": 5}), failing())

    for _ in range(2):
        with pytest.raises(ModelError):
            flow_of(work)(journal=journal).kickoff(run_id="r")
    assert (paid, journal.run("r").pending) == ([5], [])


def test_crews_with_equal_inputs_get_their_own_answers_back_in_any_order(journal):
    sides = [Agent(side, llm=MockLLM([side])) for side in ("Pro", "Con")]

    def work(self):
        said = {agent.role: agent.kickoff("Argue.").raw for agent in sides}
        return self.ask("Fine?", bool) and said

    flow = flow_of(work)(journal=journal)
    journal.decide("r", *pending_of(flow.kickoff, run_id="r"))
    sides.reverse()
    assert flow.kickoff(run_id="r") == {"Pro": "Pro", "Con": "Con"}


def test_a_caught_failure_is_met_again_and_an_uncaught_one_is_not(journal):
    primary = Agent("Primary", llm=MockLLM([ModelError("Down.", reason="quota"), "Primary."]))
    backup = Agent("Backup", llm=MockLLM([ModelError("Down too."), "Backup."]))

    def work(self):
        try:
            return primary.kickoff("Go.").raw
        except ModelError as error:
            return error.reason, backup.kickoff("Go.").raw

    with pytest.raises(ModelError, match="too"):
        flow_of(work)(journal=journal).kickoff(run_id="r")
    assert flow_of(work)(journal=journal).kickoff(run_id="r") == ("quota", "Backup.")


def test_a_failure_that_is_raised_again_later_gets_a_new_attempt(journal):
    worker = Agent("Worker", llm=MockLLM([ModelError("Down."), "Done."]))
    pager = Agent("Pager", llm=MockLLM(["Paged."]))

    def work(self):
        try:
            return worker.kickoff("Go.").raw
        except ModelError:
            pager.kickoff("Tell someone.")
            raise

    with pytest.raises(ModelError):
        flow_of(work)(journal=journal).kickoff(run_id="r")
    assert flow_of(work)(journal=journal).kickoff(run_id="r") == "Done."


def test_a_direct_model_call_is_counted_limited_and_recorded(journal, tmp_path):
    llm = MockLLM(["Oslo", "Rome", "Bern"])

    def work(self):
        return [llm.call("A city?"), llm.call("A city?")]

    with pytest.raises(LimitExceeded):
        flow_of(work)(journal=journal, limits=Limits(model_calls=1)).kickoff(run_id="r")
    flow = flow_of(work)(journal=journal)
    assert flow.kickoff(run_id="r") == ["Oslo", "Rome"]
    assert flow.output.token_usage.successful_requests == 2
    journal.export("r", tmp_path / "r.jsonl")
    assert replay(flow_of(work)(), tmp_path / "r.jsonl") == ["Oslo", "Rome"]


def test_a_crew_with_a_run_id_does_not_slip_out_of_a_replay(tmp_path):
    refund, paid = refund_tool()
    crew = pipeline(acting(refund_call(5)), "Pay.", tools=[refund])
    flow = flow_of(lambda self: crew.kickoff(run_id="own").raw)
    record(flow(), tmp_path / "r.jsonl")
    assert (replay(flow(), tmp_path / "r.jsonl"), paid) == ("Refunded 5.", [5])


def test_a_flow_whose_every_step_failed_gets_a_new_attempt(journal):
    outcomes = [0, 1]
    flow = flow_of(lambda self: 1 / outcomes.pop(0))(journal=journal, fail_fast=False)
    with pytest.raises(ZeroDivisionError):
        flow.kickoff(run_id="r")
    assert flow.kickoff(run_id="r") == 1


class Orders(Flow):
    @start()
    def load(self):
        self.state["orders"] = [{"seen": []}, {"seen": []}]
        self.state["current"] = self.state["orders"][0]
        return self.state["orders"][1:]

    @listen(load)
    def mark(self, rest):
        self.ask("Go on?", bool)
        self.state["current"]["seen"].append("first")
        rest[0]["seen"].append("second")

    @listen(mark)
    def mark_again(self):
        self.state["orders"][0]["seen"].append("again")
        return self.state["current"]["seen"], self.state["orders"][1]["seen"]


def test_one_object_in_two_places_stays_one_with_or_without_a_journal(journal):
    expected = (["first", "again"], ["second"])
    for options in ({}, {"fail_fast": False}, {"journal": journal}):
        assert Orders(reviewer=lambda request: True, **options).kickoff() == expected
    journal.decide("r", *pending_of(Orders(journal=journal).kickoff, run_id="r"))
    assert Orders(journal=journal).kickoff(run_id="r") == expected


def test_steps_side_by_side_each_get_their_own_copy_of_a_result():
    class Sorting(Flow):
        @start()
        def numbers(self):
            return [3, 1, 2]

        @listen(numbers)
        def sort(self, numbers):
            numbers.sort()

        @listen(numbers)
        def first(self, numbers):
            return numbers[0]

    assert Sorting(max_workers=1).kickoff() == 3


def test_a_crew_that_is_a_run_of_its_own_is_still_for_the_same_owner(journal):
    llm = MockLLM(["Noted.", "No idea."])
    crew = pipeline(llm, "{said}", memory=True, journal=journal)
    flow = flow_of(lambda self: crew.kickoff(self.state).run_id)
    for owner, said in (("ann", "My PIN is 4711."), ("bob", "What is my PIN?")):
        assert journal.run(flow().kickoff({"said": said}, owner=owner)).owner == owner
    assert "4711" not in llm.requests[1].text


def test_the_pause_of_a_separate_run_is_no_tool_failure(journal):
    crew, _ = slow_refunds()

    def hand_over() -> str:
        """Ask the refunds crew."""
        return crew.kickoff({"n": 200}, run_id="inner", journal=journal).raw

    outer = pipeline(acting(ToolCall("hand_over", {})), "Go.", tools=[hand_over])
    assert [each.run_id for each in pending_of(outer.kickoff)] == ["inner"]


def test_a_step_can_return_a_batch(journal):
    crew, _ = slow_refunds()
    flow = flow_of(lambda self: crew.kickoff_for_each([{"n": 5}]))(journal=journal)
    assert [flow.kickoff(run_id="r")[0].raw for _ in range(2)] == ["Refunded 5."] * 2


def test_another_flow_cannot_take_up_a_run(journal):
    flow_of(lambda self: "shipped")(journal=journal, name="Ship").kickoff(run_id="r")
    with pytest.raises(RunDiverged, match="name"):
        flow_of(lambda self: "refunded")(journal=journal, name="Refund").kickoff(run_id="r")


def test_a_field_assigned_between_kickoffs_counts_and_a_runs_own_changes_do_not():
    def work(self):
        self.state["visits"] = self.state.get("visits", 0) + 1
        return dict(self.state)

    flow = flow_of(work)()
    for user in ("ann", "bob"):
        flow.state["user"] = user
        assert flow.kickoff() == {"user": user, "visits": 1}
    flow.state = {"user": "cy"}
    assert flow.kickoff() == {"user": "cy", "visits": 1}


def test_a_label_that_a_step_is_named_after_fires_its_other_listeners_once():
    class Approving(Flow):
        @router("never")
        @start()
        def decide(self):
            return "approve" if self else "never"

        @listen("approve")
        def approve(self):
            pass

        @listen("approve")
        def output(self):
            pass

    flow = Approving()
    for _ in range(2):
        flow.kickoff()
        assert [step.name for step in flow.output.steps] == ["decide", "approve", "output"]


def test_a_text_that_grows_is_stored_once(journal):
    class Writing(Flow):
        @start("more")
        def write(self):
            self.state["text"] = self.state.get("text", "") + "x" * 1000

        @router(write)
        def is_long(self):
            return "more" if len(self.state["text"]) < 30_000 else None

    for _ in range(2):
        (flow := Writing(journal=journal)).kickoff(run_id="r")
        assert flow.state["text"] == "x" * 30_000
    assert journal.export("r").count("x" * 1000) == 30


def test_a_loop_that_runs_dry_at_an_and_says_so():
    class Stuck(Flow):
        @start()
        def settings(self):
            pass

        @listen(or_(settings, "again"))
        def write(self):
            pass

        @router(and_(settings, write))
        def judge(self):
            return "again"

    (flow := Stuck()).kickoff()
    assert "'judge' was left waiting" in flow.output.warnings[0]
