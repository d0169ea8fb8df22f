"""Targets, budgets and resumes."""

import asyncio
from dataclasses import dataclass

import pytest

from crewai_py import (
    Agent,
    AgenticLoop,
    CancelToken,
    ConfigError,
    Crew,
    Flow,
    GuardrailError,
    LimitExceeded,
    Limits,
    ModelError,
    RunCancelled,
    Task,
    tool,
)
from crewai_py.evals import Case, Judge, called, compare, contains, evaluate, evaluate_async
from crewai_py.flow import listen, start
from crewai_py.knowledge import Knowledge
from crewai_py.llm import Fallback
from crewai_py.memory import Memory
from crewai_py.testing import MockLLM, ToolCall
from tests.evals.helpers import CAPITALS, CASES, atlas, geographer, grade, statuses
from tests.observe.report_runs import after
from tests.support.model_server import model_server


def test_a_crew_is_scored_by_the_expected_answers_which_it_never_sees():
    llm = atlas(Peru="Cusco", Chad=ModelError("Down."))
    report = evaluate(geographer(llm), CASES)
    assert statuses(report) == ["passed", "passed", "failed", "failed"]
    assert (report.pass_rate, bool(report), report.scores["equals"].mean) == (0.5, False, 0.5)
    assert [each.case for each in report.failures] == CASES[2:]
    assert isinstance(report.results[3].error, ModelError)
    assert not any("Paris" in request.text for request in llm.requests)
    assert report.token_usage.successful_requests == 3


@pytest.mark.parametrize(
    "inputs",
    [
        "Peru?",
        {"question": "Peru?"},
        {"message": "Peru?", "tone": "brief"},
        [{"role": "user", "content": "Peru?"}],
    ],
)
def test_an_agent_takes_a_text_in_any_of_its_forms(inputs):
    assert evaluate(Agent("Geographer", llm=atlas()), [Case(inputs, "Lima")])


@dataclass
class Place:
    land: str = ""


class Lookup(Flow[Place]):
    @start()
    def find(self):
        if self.state.land == "Chad":
            raise KeyError("no map")
        return geographer(atlas()).kickoff({"land": self.state.land})

    @listen(find)
    def same(self, found):
        return found


@pytest.mark.parametrize("flow", [Lookup, Lookup()])
def test_a_flow_or_its_class_runs_side_by_side_and_a_crash_is_a_failed_case(flow):
    report = evaluate(flow, CASES)
    assert statuses(report) == ["passed", "passed", "passed", "failed"]
    assert isinstance(report.results[3].error, KeyError)
    assert report.token_usage.successful_requests == 3
    assert "no map" in report.html


def test_a_function_makes_the_target_for_each_case():
    cases = [Case("Say it.", word, metadata={"word": word}) for word in ("yes", "no")]
    assert evaluate(lambda case: Agent("Echo", llm=MockLLM([case.metadata["word"]])), cases)


def test_cases_run_side_by_side_also_from_a_coroutine():
    together = asyncio.Barrier(4)

    async def reply(request):
        await asyncio.wait_for(together.wait(), 30)
        return "Paris"

    report = asyncio.run(evaluate_async(geographer(MockLLM(reply)), CASES))
    assert statuses(report) == ["passed", "failed", "failed", "failed"]


def test_repeats_are_runs_of_their_own_and_do_not_narrow_the_interval():
    once = evaluate(geographer(atlas(Peru="Cusco")), CASES)
    often = evaluate(geographer(llm := atlas(Peru="Cusco")), CASES, repeat=5)
    assert (len(llm.requests), len(often.results)) == (20, 20)
    assert once.interval == often.interval == pytest.approx((0.3006, 0.9544), abs=1e-4)


def test_no_case_learns_from_another_even_inside_a_flow():
    memory = Memory(scope="shared")
    crew = geographer(atlas(), memory=memory)

    class Asking(Flow[Place]):
        @start()
        def find(self):
            return crew.kickoff({"land": self.state.land}).raw

    assert evaluate(crew, CASES)
    assert evaluate(Asking, CASES)
    assert memory.entries(scope="shared") == []


def test_one_budget_covers_the_judge_and_what_is_left_undone_has_not_passed():
    llm, judge = atlas(), MockLLM(lambda request: grade(9))
    options = {"checks": Judge(judge), "limits": Limits(model_calls=3), "concurrency": 1}
    report = evaluate(geographer(llm), CASES, **options)
    assert (len(llm.requests), len(judge.requests)) == (2, 1)
    assert statuses(report) == ["passed", "unfinished", "unfinished", "unfinished"]
    assert (report.pass_rate, type(report.stopped)) == (0.25, LimitExceeded)
    assert "Unfinished, and counted as not passed: 3. LimitExceeded" in str(report)


def test_an_account_out_of_credit_fails_no_case():
    llm = atlas(Spain=ModelError("No credit.", reason="quota"))
    report = evaluate(geographer(llm), CASES, concurrency=1)
    assert statuses(report) == ["passed", "unfinished", "unfinished", "unfinished"]
    assert report.scores["equals"].mean == 1


def test_a_cancel_raises_with_the_report_so_far():
    token = CancelToken()

    def reply(request):
        if "Spain" in request.text:
            token.cancel()
        return "Paris"

    with pytest.raises(RunCancelled) as caught:
        evaluate(geographer(MockLLM(reply)), CASES, cancel=token, concurrency=1)
    assert statuses(caught.value.partial) == ["passed", *["unfinished"] * 3]


def test_progress_counts_the_passes(capsys):
    evaluate(geographer(atlas(Peru="Cusco")), CASES, progress=True)
    assert "4/4 runs done, 3 passed" in capsys.readouterr().err


def test_a_resume_pays_for_nothing_twice_and_gives_the_same_figures(journal):
    llm = MockLLM([after(0.02, city) for city in CAPITALS.values()])
    judge = MockLLM(lambda request: grade(9))
    options = {"checks": Judge(judge), "journal": journal, "run_id": "capitals", "concurrency": 1}
    for calls, passed in ((3, 1), (3, 1), (6, 3), (8, 4), (8, 4)):
        report = evaluate(geographer(llm), CASES, limits=Limits(model_calls=calls), **options)
        assert (len(llm.requests) + len(judge.requests), report.pass_rate) == (calls, passed / 4)
    fresh = evaluate(geographer(atlas()), CASES, checks=Judge(judge))
    assert (report.token_usage, report.judge_usage) == (fresh.token_usage, fresh.judge_usage)
    assert all(each.restored for each in report.results)
    assert sum(each.seconds for each in report.results) >= 0.02  # Windows's clock is coarse.
    assert "Name the capital of Peru." in report.html
    journal.delete("capitals")
    assert journal.runs() == []


def test_cases_may_be_reordered_and_added_and_the_checks_changed(journal):
    crew = geographer(llm := atlas(Spain="It is Madrid."), journal=journal)
    assert evaluate(crew, CASES[:2], run_id="x").pass_rate == 0.5
    assert evaluate(crew, CASES[::-1], run_id="x", checks=contains, repeat=2).pass_rate == 1
    assert len(llm.requests) == 8


def test_an_edited_prompt_or_setting_is_never_scored_by_the_old_runs(journal):
    with model_server(["Paris", "Lyon", "Nice", "Metz"]) as server:
        crews = [
            geographer(server.llm()),
            geographer(server.llm(), backstory="You are brief."),
            geographer(server.llm(temperature=0.5)),
            geographer(server.llm()),
        ]
        reports = [evaluate(each, CASES[:1], journal=journal, run_id="x") for each in crews]
        other = evaluate(crews[0], CASES[:1], journal=journal, run_id="x", llm=server.llm(seed=1))
    answers = [each.results[0].output.raw for each in (*reports, other)]
    assert answers == ["Paris", "Lyon", "Nice", "Paris", "Metz"]


def test_another_agent_context_or_knowledge_is_an_edit_too(journal):
    def crew(who=0, context=None, **options):
        agents = [Agent(role, llm=llm, **options) for role in ("One", "Two")]
        tasks = [
            Task("Think.", agent=agents[0]),
            Task("{land}?", agent=agents[who], context=context),
        ]
        return Crew(agents, tasks, journal=journal)

    llm, facts = MockLLM(lambda request: "Paris"), Knowledge(texts="Paris is large.")
    crews = [crew(), crew(who=1), crew(context=[]), crew(knowledge=facts), crew()]
    restored = [evaluate(each, CASES[:1], run_id="x").results[0].restored for each in crews]
    assert restored == [False, False, False, False, True]


def test_a_spent_budget_still_reads_back_every_stored_run(journal):
    options = {"journal": journal, "run_id": "x", "limits": Limits(model_calls=3)}
    evaluate(geographer(atlas()), CASES[1:], **options)
    report = evaluate(geographer(atlas()), CASES, **options)
    assert statuses(report) == ["unfinished", "passed", "passed", "passed"]


def test_runs_that_write_one_file_take_turns(tmp_path):
    async def reply(request):
        await asyncio.sleep(0)
        return next(city for land, city in CAPITALS.items() if land in request.text)

    tasks = [Task("{land}?", output_file="city.txt"), Task("{land} again?")]
    crew = Crew([Agent("Writer", llm=MockLLM(reply))], tasks, output_dir=tmp_path)
    assert evaluate(
        crew, CASES, checks=lambda _, case: case.expected in (tmp_path / "city.txt").read_text()
    )


def test_a_failure_of_its_own_gets_no_second_chance_but_an_outage_does(journal):
    def known(output):
        return output.raw != "Cusco"

    options = {"journal": journal, "run_id": "x"}
    first = evaluate(
        geographer(atlas(Peru="Cusco", Chad=ModelError("Down.")), guardrails=[known]),
        CASES,
        **options,
    )
    again = evaluate(geographer(llm := atlas(), guardrails=[known]), CASES, **options)
    assert (first.pass_rate, statuses(again)[2:], len(llm.requests)) == (
        0.5,
        ["failed", "passed"],
        1,
    )
    before, after = first.results[2], again.results[2]
    assert (type(after.error), str(after.error)) == (GuardrailError, str(before.error))
    assert after.output.token_usage == before.output.token_usage


def test_an_agent_that_ran_out_of_turns_gets_no_second_chance(journal):
    @tool
    def look(page: int) -> str:
        """Look at a page."""
        return "Nothing."

    llm = MockLLM(lambda request: ToolCall("look", {"page": len(llm.requests)}))
    agent = Agent("Reader", llm=llm, tools=[look], max_iter=2)
    evaluate(agent, [Case("Find it.", "It")], journal=journal, run_id="x")
    paid = len(llm.requests)
    [result] = evaluate(agent, [Case("Find it.", "It")], journal=journal, run_id="x").results
    assert (result.restored, result.error.limit, len(llm.requests)) == (True, "max_iter", paid)


def test_a_case_waits_for_its_approval_and_holds_up_no_other(journal):
    @tool(requires_approval=True)
    def refund(amount: int) -> str:
        """Refund a customer."""
        return "Refunded."

    def reply(request):
        is_new = "Refund me" in request.text and "Refunded." not in request.text
        return ToolCall("refund", {"amount": 5}) if is_new else "Done"

    agent = Agent("Support", llm=MockLLM(reply), tools=[refund])
    cases = [Case("Refund me.", checks=called(refund)), Case("Hello.", "Done")]
    report = evaluate(agent, cases, journal=journal, run_id="x")
    assert statuses(report) == ["paused", "passed"]
    assert "Waiting for a person" in report.html
    [asked] = report.results[0].error.pending
    journal.decide(asked.run_id, asked)
    assert evaluate(agent, cases, journal=journal, run_id="x")
    assert evaluate(agent, cases, reviewer=lambda request: True)


def test_an_evaluation_in_a_flows_step_is_part_of_that_run(journal):
    llm, judge, fails = atlas(), MockLLM(lambda request: grade(9)), [True]

    class Nightly(Flow):
        @start()
        def score(self):
            report = evaluate(geographer(llm), CASES, checks=Judge(judge))
            if fails and fails.pop():
                raise OSError("The disk is full.")
            return report.pass_rate

    with pytest.raises(OSError, match="disk"):
        Nightly(journal=journal).kickoff(run_id="night")
    assert Nightly(journal=journal).kickoff(run_id="night") == 1
    assert (len(llm.requests), len(judge.requests), len(journal.runs())) == (4, 4, 1)


def test_a_case_has_files_of_its_own_and_runs_anew_when_one_is_edited(tmp_path, journal):
    case = Case("Which capital?", "Lima", input_files=[tmp_path / "letter.txt"])
    for land, passes in (("Peru", True), ("Spain", False)):
        (tmp_path / "letter.txt").write_text(f"Greetings from {land}")
        report = evaluate(Agent("Reader", llm=atlas()), [case], journal=journal, run_id="x")
        assert bool(report) is passes


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([], {}, "no cases"),
        ([{"land": "Peru"}], {}, "a list of Case"),
        ([Case("Peru", "Lima")], {}, "needs a dict of inputs"),
        ([*CASES, Case({"land": "Peru"})], {}, "'Peru' has no expected answer"),
        (CASES, {"checks": []}, "Nothing checks"),
        (CASES, {"checks": ["short"]}, "functions of the output"),
        (CASES, {"pass_score": 8}, "0 to 1"),
        (CASES, {"repeat": 0}, "1 or more"),
        (CASES, {"repeat": 10**9}, "up to 100,000 runs"),
        (CASES, {"concurrency": 0}, r"evaluate\(concurrency=\)"),
        (CASES, {"repeats": 2}, "'repeat'"),
    ],
)
def test_a_mistake_is_refused_before_any_model_is_paid(cases, options, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(geographer(llm := atlas()), cases, **options)
    assert not llm.requests


def test_what_is_no_target_is_refused():
    with pytest.raises(ConfigError, match="Agent, Crew or Flow"):
        evaluate("crew", CASES)
    with pytest.raises(ConfigError, match="Name that one 'message'"):
        evaluate(Agent("A", llm=atlas()), [Case(CAPITALS, "Lima")])
    with pytest.raises(ConfigError, match='name=""'):
        evaluate(Crew([Agent("A", llm=atlas())], [Task("{id}?")]), [Case({}, "Lima", name="7")])
    with pytest.raises(ConfigError, match="a dict such as"):
        compare([geographer(atlas())], CASES)


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("inputs", "Give that to each Case"),
        ("input_files", "Give that to each Case"),
        ("encoding", r"In place of the path, pass read_cases\(path, encoding="),
        ("repeats", "Did you mean 'repeat'"),
    ],
)
def test_an_unknown_keyword_is_refused_with_its_fix(keyword, hint):
    with pytest.raises(ConfigError, match=rf"evaluate\(\) has no keyword '{keyword}'. {hint}"):
        evaluate(geographer(atlas()), CASES, **{keyword: 2})


def agreeable(model="mock"):
    verdict, score = {"passed": True, "reason": "Fine."}, {"score": 90, "feedback": "Fine."}
    return MockLLM(lambda request: verdict if '"passed"' in request.text else score, model=model)


def asking(backstory):
    """Two agents that are each other's tools."""
    expert = Agent("Expert", backstory=backstory)
    helper = Agent("Helper", tools=[expert.as_tool()])
    expert.tools = [helper.as_tool()]
    return helper.as_tool()


def scoring(text):
    return AgenticLoop(
        evaluator=Crew([Agent("Critic", llm=agreeable())], [Task(text + " {answer}")])
    )


EDITS = {
    "an agent's sub-agent": lambda text: ({"tools": [asking(text)]}, {}, {}),
    "a task's sub-agent": lambda text: ({}, {"tools": [asking(text)]}, {}),
    "a spare model": lambda text: ({"llm": Fallback(agreeable(), agreeable(text))}, {}, {}),
    "an image": lambda text: ({}, {"images": [f"https://shop.test/{text}.png"]}, {}),
    "a task's rule": lambda text: ({}, {"guardrail": text}, {}),
    "a crew's rule": lambda text: ({}, {}, {"guardrails": [text]}),
    "a loop": lambda text: ({"loop": AgenticLoop(pass_score=len(text))}, {}, {}),
    "an evaluator": lambda text: ({}, {"loop": scoring(text)}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_the_cases_run_afresh_after_an_edit_beyond_the_crews_own_texts(edit, journal):
    def is_restored(text):
        agent, task, crew = EDITS[edit](text)
        target = Crew([Agent("Clerk", **agent)], [Task("Go.", **task)], llm=agreeable(), **crew)
        report = evaluate(target, [Case({})], checks=bool, journal=journal, run_id="x")
        assert report, report
        return report.results[0].restored

    assert [*map(is_restored, ["old", "old", "newer"])] == [False, True, False]
