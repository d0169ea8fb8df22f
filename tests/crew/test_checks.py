"""Typed output, guardrails, planning and the agentic loop."""

import datetime
import json
from dataclasses import dataclass
from typing import Literal, TypedDict

import pytest

from crewai_py import (
    Agent,
    AgenticLoop,
    ConfigError,
    Crew,
    Guardrail,
    GuardrailError,
    OutputError,
    Task,
)
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes, crew_of, last_told, spied_tools
from tests.support.model_server import APIS, model_server

ADD = ToolCall("add", {"a": 1, "b": 2})


@dataclass
class Trip:
    city: str
    day: datetime.date


class TripDict(TypedDict):
    city: str
    day: str


TRIP = {"city": "Porto", "day": "2026-05-01"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.mark.parametrize("keyword", ["output_type", "output_pydantic", "output_json"])
@pytest.mark.parametrize(
    ("kind", "value"),
    [(Trip, Trip("Porto", datetime.date(2026, 5, 1))), (TripDict, TRIP), (SCHEMA, TRIP)],
)
def test_every_kind_of_output_type_gives_a_value(keyword, kind, value):
    result = crew_of([f"Sure!\n```json\n{json.dumps(TRIP)}\n```"], task={keyword: kind}).kickoff()
    assert result.value == value
    assert json.loads(result.raw) == result.json_dict == result.to_dict() == TRIP
    assert (result["city"], result.pydantic) == ("Porto", None)


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [(list[TripDict], [TRIP], [TRIP]), (Literal["yes", "no"], "Yes", "yes"), (float, "1.5", 1.5)],
)
def test_an_output_type_need_not_be_an_object(kind, reply, value):
    assert crew_of([reply], task={"output_type": kind}).kickoff().value == value


@pytest.mark.interop
def test_a_pydantic_models_own_validators_send_the_answer_back():
    pydantic = pytest.importorskip("pydantic")

    class Person(pydantic.BaseModel):
        name: str

        @pydantic.field_validator("name")
        @classmethod
        def capitalised(cls, name):
            assert name.istitle(), "start with a capital"
            return name

    llm = MockLLM([{"name": "ann"}, Person(name="Ann")])
    assert crew_of(llm, task={"output_pydantic": Person}).kickoff().pydantic == Person(name="Ann")
    assert "start with a capital" in last_told(llm)


def test_fault_16_invalid_output_goes_back_with_the_reasons_and_finally_raises():
    echo = json.dumps(SCHEMA)
    llm = MockLLM([echo, '{"city": []}', "I give up."])
    with pytest.raises(OutputError, match="3 attempts") as caught:
        crew_of(llm, task={"output_type": SCHEMA}).kickoff()
    assert caught.value.raw == "I give up."
    assert "the schema itself" in llm.requests[1].messages[-1].content
    assert "city: expected string" in llm.requests[2].messages[-1].content


def test_fault_17_guardrails_see_the_value_and_a_retry_keeps_everything():
    seen = []

    def not_porto(output):
        seen.append(output.value.city)
        return output.value.city != "Porto", "Anywhere but Porto." if len(seen) == 1 else None

    llm = MockLLM(["<earlier>", "oops", TRIP, "oops", "oops", TRIP | {"city": "Faro"}])
    task = Task("Plan a trip.", output_type=Trip, guardrail=not_porto, guardrail_max_retries=1)
    assert Crew([Agent("A", llm=llm)], [Task("x"), task]).kickoff().value.city == "Faro"
    assert seen == ["Porto", "Faro"]
    for part in ("Plan a trip.", "<earlier>", '"Porto"', "Anywhere but Porto."):
        assert part in llm.requests[3].text


@pytest.mark.parametrize("api", APIS)
def test_fault_18_a_server_that_calls_no_tool_under_a_schema_still_gives_a_typed_answer(api):
    def server_model(request):
        if any(
            key in request.json for key in ("response_format", "format", "text", "output_config")
        ):
            return '{"sum": 3}'
        return ADD if len(server.requests) == 1 else "The sum is three."

    @dataclass
    class Sum:
        sum: int

    tools, calls = spied_tools()
    with model_server(server_model) as server:
        result = crew_of(server.llm(api), tools, task={"output_type": Sum}).kickoff()
    assert (result.value, calls, len(server.requests)) == (Sum(3), [("add", 1, 2)], 3)


def test_fault_19_feedback_lists_paths_and_reasons_within_a_bound():
    llm = MockLLM([[{"city": ["x" * 1000], "day": n} for n in range(200)], []])
    crew_of(llm, task={"output_type": list[Trip]}).kickoff()
    assert "[0].city: expected string" in last_told(llm)
    assert len(last_told(llm)) < 1500


class Short(Guardrail):
    async def check(self, output, context):
        return len(output.raw) <= context.deps, "Too long." if len(output.raw) > 3 else None


@pytest.mark.parametrize(
    "guardrail",
    [
        lambda output: len(output.raw) < 4,
        lambda output: (True, output.raw) if len(output.raw) < 4 else (False, "Too long."),
        lambda output: (True, output) if len(output.raw) < 4 else (False, "Too long."),
        Guardrail(lambda output, context: len(output.raw) <= context.deps, name="short"),
        Short(),
    ],
)
def test_every_form_of_guardrail_retries(guardrail):
    result = crew_of(["lengthy", "ok"], task={"guardrail": guardrail}).kickoff(deps=3)
    assert (result.raw, result.value) == ("ok", None)


def test_a_sentence_is_judged_by_a_model():
    verdicts = [{"reason": "It is English.", "passed": False}, {"reason": "Oui.", "passed": True}]
    llm, judge = MockLLM(["Hello", "Bonjour"]), MockLLM(verdicts)
    result = crew_of(llm, task={"guardrail": Guardrail("It is in French.", llm=judge)}).kickoff()
    assert (result.raw, result.token_usage.successful_requests) == ("Bonjour", 4)
    assert "It is English." in last_told(llm)
    own = MockLLM({"Task 1": ["Bonjour"], "judge": verdicts[1:]})
    assert crew_of(own, task={"guardrail": "It is in French."}).kickoff().raw == "Bonjour"


@pytest.mark.parametrize("level", ["task", "crew"])
def test_nothing_rejected_is_published(level, tmp_path):
    published, llm = [], MockLLM(["bad"] * 4)
    rules = {"guardrails": [lambda _: (False, "No.")]}
    task = {"output_file": tmp_path / "x", "callback": published.append}
    crew = {"task_callback": published.append, "step_callback": published.append}
    (task if level == "task" else crew).update(rules)
    with pytest.raises(GuardrailError, match=r"4 times: No\.") as caught:
        crew_of(llm, task=task, **crew).kickoff()
    assert (caught.value.raw, caught.value.partial.raw) == ("bad", "")
    assert (published, list(tmp_path.iterdir())) == ([], [])
    llm.assert_finished()


def test_guardrails_run_in_order_and_may_replace_the_answer():
    def edit_in_place(output):
        output.raw += "!"
        return True, output

    task = {"guardrail": lambda output: (True, output.raw.upper()), "guardrails": [edit_in_place]}
    assert crew_of(["hi"], task=task, guardrails=[lambda o: o.raw == "HI!"]).kickoff().raw == "HI!"


def test_a_replacement_must_still_match_the_type():
    def run(replacement):
        task = {"output_type": Trip, "guardrail": lambda _: (True, replacement)}
        return crew_of([TRIP], task=task).kickoff()

    assert run(Trip("Faro", datetime.date(2026, 1, 1))).value.city == "Faro"
    with pytest.raises(GuardrailError, match="does not match its output_type"):
        run({"city": "Faro"})


@pytest.mark.parametrize(
    ("guardrail", "message"),
    [(lambda _: 1 / 0, "raised ZeroDivisionError"), (lambda _: "too long", "Return True")],
)
def test_a_broken_guardrail_fails_closed_and_costs_no_retry(guardrail, message):
    with pytest.raises(GuardrailError, match=message):
        crew_of(["x"], task={"guardrail": guardrail}).kickoff()


def test_crew_guardrails_check_the_final_answer_whichever_task_gave_it():
    def crew(condition):
        agent = Agent("A", llm=MockLLM(["secret", "clean"]))
        tasks = [Task("1"), Task("2", condition=condition)]
        return Crew([agent], tasks, guardrails=[lambda output: "secret" not in output.raw])

    assert crew(lambda _: True).kickoff().raw == "clean"
    with pytest.raises(GuardrailError):
        crew(lambda _: False).kickoff()


def score(n, feedback=""):
    return {"score": n, "feedback": feedback}


@both_modes
def test_the_agentic_loop_plans_executes_evaluates_and_refines(native):
    tools, calls = spied_tools()
    llm = MockLLM(["1. Add.", ADD, "3", score(69, "Say it in words."), "three", score(70)], native)
    assert crew_of(llm, tools, agent={"loop": AgenticLoop()}).kickoff().raw == "three"
    purposes = ["plan", "task", "task", "evaluate", "task", "evaluate"]
    assert [request.purpose for request in llm.requests] == purposes
    assert "1. Add." in llm.requests[1].text
    assert "Say it in words." in llm.requests[4].text
    assert len(calls) == 1


@pytest.mark.parametrize("refinements", [0, 2])
def test_an_answer_that_never_scores_enough_fails(refinements):
    llm = MockLLM(["meh", score(10)] * (refinements + 1))
    crew = crew_of(
        llm,
        agent={"loop": AgenticLoop(pass_score=5)},
        task={"loop": AgenticLoop(max_refinements=refinements)},
    )
    with pytest.raises(GuardrailError, match="scored 10 of 100"):
        crew.kickoff()
    llm.assert_finished()


def test_a_reviewing_agent_may_use_its_tools_and_a_rewrite_may_not():
    tools, calls = spied_tools()
    critic = Agent("Critic", llm=MockLLM([ADD, score(0), "not approved", score(90)]), tools=tools)
    llm = MockLLM(["4", "3"], native_tools=True)
    loop = AgenticLoop(evaluator=critic, plan=False, rewrite_only=True)
    result = crew_of(llm, tools, task={"loop": loop}).kickoff()
    assert (result.raw, len(calls), llm.requests[1].tool_choice) == ("3", 1, "none")
    assert result.usage_by_agent["Critic"].successful_requests == 4


def test_a_reviewing_crew_joins_the_run():
    judge = MockLLM([score(20, "Weak."), "Excellent, 95 points."])
    panel = Crew([Agent("Judge", llm=judge)], [Task("Score {answer} for: {task}")])
    llm = MockLLM(["v1", "v2", score(95)])
    result = crew_of(llm, task={"loop": AgenticLoop(evaluator=panel)}).kickoff()
    assert (result.raw, result.token_usage.successful_requests) == ("v2", 5)
    assert "Score v2 for: Do the job." in judge.requests[1].text
    with pytest.raises(ConfigError, match="never see the answer"):
        crew_of([], task={"loop": AgenticLoop(evaluator=crew_of([]))}).kickoff()


def test_one_crew_plan_is_shown_to_every_task_and_changes_no_declaration():
    llm, planner = MockLLM(["a", "b"]), MockLLM(["<plan>"])
    crew = Crew(
        [Agent("A", llm=llm)], [Task("One {x}"), Task("Two")], planning=True, planning_llm=planner
    )
    crew.kickoff({"x": "!"})
    assert "One !" in planner.requests[0].text
    assert all("<plan>" in request.text for request in llm.requests)
    assert crew.tasks[0].description == "One {x}"


@pytest.mark.parametrize(("ready", "used", "warnings"), [([0, 1], "p1", 0), ([0, 0, 0], "p2", 1)])
def test_an_agent_that_reasons_drafts_until_it_is_ready(ready, used, warnings):
    llm = MockLLM([*({"plan": f"p{n}", "ready": bool(r)} for n, r in enumerate(ready)), "done"])
    result = crew_of(llm, agent={"reasoning": True}).kickoff()
    assert f"The plan to follow:\n{used}" in last_told(llm)
    assert len(result.warnings) == warnings
