"""The keywords and methods of Agent, Task and Crew, as CrewAI's projects use them."""

import asyncio
import io
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from crewai import Agent, Crew, Process, Task, TaskOutput
from crewai.agents.parser import AgentAction, AgentFinish
from crewai.tasks.conditional_task import ConditionalTask
from crewai.tools import tool

import crewai_py
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told


@tool("Stock Level")
def stock(product: str) -> int:
    """Units in stock."""
    return 7


LOOK = ToolCall("stock_level", {"product": "lamp"})


@dataclass
class Lamp:
    price: int


def echo():
    return MockLLM(lambda request: request.text)


# Keywords


def test_config_fills_what_is_absent_or_none_and_quoted_values_are_read():
    config = {"role": "A\n", "goal": "B", "verbose": "False", "max_iter": "3", "llm": "openai/x"}
    made = Agent(config=config, goal=None, backstory="C", role="D", max_rpm=0)
    assert (made.role, made.goal, made.verbose, made.max_iter) == ("D", "B", False, 3)
    assert (made.llm.model, made.tools, made.max_rpm) == ("openai/x", [], None)
    assert Task(config={"description": "E", "name": "1"}).name == "1"


@pytest.mark.parametrize(
    ("make", "keyword", "value", "advice"),
    [
        (agent, "allow_code_execution", True, "DockerTool"),
        (agent, "code_execution_mode", "safe", "DockerTool"),
        (agent, "function_calling_llm", script(), "own model"),
        (agent, "respect_context_window", False, ""),
        (agent, "max_itr", 3, "Did you mean 'max_iter'"),
        (task, "verbose", True, ""),
        (task, "inputs", {"a": 1}, "kickoff"),
        (lambda _, **keywords: crew(task(), **keywords), "tracing", True, "Nothing is sent"),
    ],
)
def test_an_idle_keyword_gives_one_warning_at_the_users_line(make, keyword, value, advice):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = [make(None, **{keyword: value}), make(None, config={keyword: value})]
    [warning] = caught
    assert f"({keyword}=) has no effect here." in str(warning.message)
    assert advice in str(warning.message) and warning.filename.endswith("helpers.py")
    assert [getattr(each, keyword) for each in made] == [value, value]


def test_a_keyword_that_asks_for_what_happens_anyway_is_silent():
    who = agent(script("Hi."), allow_code_execution=False, respect_context_window=True, mcps=[])
    assert crew(task(who), tracing=False, memory=False, share_crew=False).kickoff().raw == "Hi."


def test_a_subclass_may_annotate_keywords_of_its_own():
    class Graded(Agent):
        grade: int = 1

    assert Graded(role="A", grade=2).grade == 2


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Agent(goal="A"), "role="),
        (lambda: agent(None, tools=[3]), "tools or functions"),
        (lambda: task(output_file="../x.md"), "'..'"),
        (lambda: task(output_json=Lamp, output_pydantic=Lamp), "only one"),
        (lambda: Crew(process=Process.hierarchical), "manager_llm"),
    ],
)
def test_a_mistake_is_a_value_error_where_it_is_made(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


def test_verbose_prints_and_the_old_level_two_also_gives_text(capsys):
    assert not isinstance(run(script("Hi."), verbose=True), str)
    assert "Hi." in capsys.readouterr().out
    result = crew(task(agent(script('{"price": 5}')), output_json=Lamp), verbose=2).kickoff()
    assert (result.upper(), result["price"], result[0]) == ("{'PRICE': 5}", 5, "{")
    assert result.tasks_output[0].json_dict == {"price": 5}
    assert "price" in capsys.readouterr().out


def test_max_iter_forces_an_answer():
    llm = script(LOOK, "Seven.")
    assert run(llm, tools=[stock], max_iter=1).raw == "Seven."
    assert llm.requests[1].tool_choice == "none"


def test_max_execution_time_is_a_timeout_error():
    @tool
    async def wait():
        """Wait."""
        await asyncio.sleep(60)

    with pytest.raises(TimeoutError) as caught:
        run(script(ToolCall("wait")), tools=[wait], max_execution_time=0.05)
    assert isinstance(caught.value, crewai_py.LimitExceeded) and caught.value.run_id


@pytest.mark.parametrize("owner", ["agent", "crew"])
def test_max_rpm_holds_across_kickoffs(owner):
    limit = {"agent": {}, "crew": {}, owner: {"max_rpm": 1}}
    limited = crew(task(agent(echo(), **limit["agent"])), **limit["crew"])
    limited.kickoff()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(limited.kickoff_async(), 0.05))


def test_planning_markdown_and_the_date_reach_the_prompt():
    who = agent(echo(), inject_date=True, date_format="day %d")
    planned = crew(task(who, markdown=True), planning=True, planning_llm=script("Step one."))
    prompt = planned.kickoff().raw
    assert all(each in prompt for each in ("Step one.", "Markdown", "Date: day "))


def test_a_date_format_that_has_no_date_in_it_is_left_out_with_a_warning():
    who = agent(echo(), inject_date=True, date_format="YYYY-MM-DD")
    with pytest.warns(UserWarning, match="date_format='YYYY-MM-DD' has no effect"):
        assert "Date" not in crew(task(who)).kickoff().raw


def test_an_agent_can_cache_its_tools():
    result = run(script(LOOK, LOOK, "Seven."), tools=[stock], cache=True)
    assert [trace.cached for trace in result.tool_traces] == [False, True]


# Inputs and context


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ({"a": [1], "b-c": "{a}"}, '[1] {a} {[1]} {"a": 1} {é} {} {1}'),
        ({}, '{a} {b-c} {{a}} {"a": 1} {é} {} {1}'),
        (None, '{a} {b-c} {{a}} {"a": 1} {é} {} {1}'),
    ],
)
def test_inputs_fill_names_and_leave_other_braces(inputs, text):
    template = '{a} {b-c} {{a}} {"a": 1} {é} {} {1}'
    who = Agent(role=template, goal=template, backstory=template, llm=echo())
    one = Task(description=template, expected_output=template, agent=who)
    assert crew(one).kickoff(inputs=inputs).raw.count(text) == 5
    assert one.description == text


def test_a_missing_input_raises_before_any_call():
    with pytest.raises(ValueError, match="'topic'"):
        crew(task(agent(script()), "{topic}")).kickoff(inputs={"other": 1})


@pytest.mark.parametrize(
    ("context", "seen"), [("unset", "AB"), ([1], "B"), ([], ""), (None, "")], ids=str
)
def test_context(context, seen):
    who = agent(script("<A>", "<B>"))
    earlier = [task(who), task(who)]
    given = {} if context == "unset" else {"context": context and [earlier[n] for n in context]}
    prompt = crew(*earlier, task(agent(echo(), "Echo"), **given)).kickoff().raw
    assert "".join(each for each in "AB" if f"<{each}>" in prompt) == seen


def test_context_may_come_from_another_crew_but_not_from_later():
    first = task(agent(script("Has {braces} and {{more}}.")))
    second = task(agent(echo()), context=[first])
    with pytest.raises(ValueError, match="future task"):
        crew(second, first).kickoff()
    crew(first).kickoff()
    assert "Has {braces} and {{more}}." in crew(second).kickoff({"a": 1}).raw


def test_tasks_may_share_a_name_or_be_listed_twice():
    who = agent(script("1", "2", "3"))
    twice = task(who, name="a")
    result = crew(twice, twice, task(who, name="a")).kickoff()
    assert [each.raw for each in result.tasks_output] == ["1", "2", "3"]


def test_a_conditional_task_gets_the_output_before_it():
    who, seen = agent(script("One.", "Three.")), []
    common = {"description": "Maybe.", "agent": who, "context": []}
    skipped = ConditionalTask(condition=lambda output: seen.append(output.raw), **common)
    last = ConditionalTask(condition=lambda output: not seen.append(output.raw), **common)
    result = crew(task(who), skipped, last).kickoff()
    assert [each.raw for each in result.tasks_output] == ["One.", "", "Three."]
    assert (seen, skipped.output.raw) == (["One.", ""], "")


# Answers


def test_output_json_and_its_file():
    one = task(agent(script('{"price": "5"}')), output_json=Lamp, output_file="/out/lamp.json")
    result = crew(one).kickoff()
    assert result.json_dict == result.to_dict() == json.loads(result.json) == {"price": 5}
    assert (result["price"], str(result), result.pydantic) == (5, "{'price': 5}", None)
    assert one.output is result.tasks_output[0] and one.output.output_format == "json"
    assert json.loads(Path("out/lamp.json").read_text()) == {"price": 5}
    assert json.loads(result.model_dump_json())["tasks_output"][0]["json_dict"] == {"price": 5}


def test_a_plain_result_and_its_usage():
    team = crew(task(agent(script("Hi.")), output_file="{name}.md"))
    result = team.kickoff({"name": "x"})
    assert (str(result), result.to_dict(), Path("x.md").read_text()) == ("Hi.", {}, "Hi.")
    assert result.tasks_output[0].summary == "Do it...."
    assert result.token_usage.model_dump()["successful_requests"] == 1
    assert team.usage_metrics == result.token_usage
    with pytest.raises(KeyError):
        result["price"]


@pytest.mark.parametrize(
    ("value", "raw"),
    [("New.", "New."), ({"a": 1}, '{"a": 1}'), (TaskOutput(raw="Made.", agent="A"), "Made.")],
)
def test_a_guardrail_replaces_the_answer(value, raw):
    assert crew(task(agent(script("Old.")), guardrail=lambda _: (True, value))).kickoff().raw == raw


def test_a_guardrail_may_set_the_typed_answer():
    def cheaper(output):
        output.json_dict = {"price": output["price"] - 1}
        return True, output

    one = task(agent(script('{"price": 5}')), output_json=Lamp, guardrail=cheaper)
    assert crew(one).kickoff()["price"] == 4


def test_guardrails_override_guardrail_and_give_up_after_their_retries():
    llm = script("A.", "B.")
    rules = {"guardrail": lambda _: 1 / 0, "guardrails": [lambda _: (False, "Shorter.")]}
    with pytest.raises(crewai_py.GuardrailError):
        crew(task(agent(llm), guardrail_max_retries=1, **rules)).kickoff()
    assert "Shorter." in llm.requests[1].text and "A." in llm.requests[1].text


def test_a_sentence_is_judged_by_the_agents_model():
    llm = script("Hi.", {"passed": True, "reason": "It is."})
    assert crew(task(agent(llm), guardrail="It is polite.")).kickoff().raw == "Hi."
    assert "It is polite." in llm.requests[1].text


def test_callbacks_run_in_order_and_an_edit_is_passed_on():
    seen = []

    def edit(output):
        seen.append(Path("a.md").read_text())
        output.raw = "Edited."

    first = task(agent(script(LOOK, "Seven."), tools=[stock]), output_file="a.md", callback=edit)
    watchers = {"step_callback": seen.append, "task_callback": lambda o: seen.append(o.raw)}
    result = crew(first, task(agent(echo(), step_callback=id)), **watchers).kickoff()
    action, finish, *rest = seen
    assert isinstance(action, AgentAction) and isinstance(finish, AgentFinish)
    assert (action.tool, action.result, finish.output) == ("stock_level", "7", "Seven.")
    assert rest == ["Seven.", "Edited.", result.raw] and "Edited." in result.raw


def test_human_input_is_read_from_standard_input(monkeypatch, capsys):
    llm = script("Long\x1b[2J.", "Short.")
    monkeypatch.setattr("sys.stdin", io.StringIO("Shorter.\n\n"))
    assert crew(task(agent(llm), human_input=True)).kickoff().raw == "Short."
    assert "Shorter." in llm.requests[1].text and "Long?[2J." in capsys.readouterr().out
    with pytest.raises(ValueError, match="standard input has ended"):
        crew(task(agent(echo()), human_input=True)).kickoff()


# Ways to run


def test_each_kind_of_kickoff():
    team, rows = crew(task(agent(echo()), "<{n}>")), [{"n": 1}, {"n": 2}]
    results = [
        *team.kickoff_for_each(inputs=rows),
        *asyncio.run(team.kickoff_for_each_async(inputs=rows)),
        asyncio.run(team.kickoff_async(inputs={"n": 3})),
        list(team.kickoff_stream({"n": 4}))[-1].output,
    ]
    assert all(f"<{n}>" in each.raw for n, each in zip("121234", results, strict=True))
    team.kickoff_for_each(rows)
    assert team.usage_metrics.successful_requests == 2


def test_a_task_or_an_agent_runs_alone():
    who = agent(echo(), "{role}")
    one = task(who)
    assert "Earlier." in one.execute_sync(context="Earlier.").raw == one.output.raw
    assert "Do it." in one.execute() == who.execute_task(task())
    assert "{role}" in who.kickoff("Hi.").raw
    checked = agent(script('{"price": 1}'), guardrail=lambda output: (True, {"price": 2}))
    assert checked.kickoff("Price?", response_format=Lamp)["price"] == 2


def test_what_is_set_after_construction_counts():
    who = agent(None)
    one = task()
    team = crew(one)
    who.llm, one.agent = script(LOOK, "Seven."), who
    who.tools.append(stock)
    assert told(team.kickoff()) == ["7"]


def test_a_project_can_move_over_one_class_at_a_time(tmp_path):
    ours = crewai_py.Agent("New", llm=script(LOOK, "Seven."), tools=[stock])
    tasks = [crewai_py.Task("Count {what}.", agent=ours), task(agent(script("A.", "B.")))]
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        team = crew(*tasks, journal=journal)
        assert told(team.kickoff({"what": "lamps"}, run_id="one")) == ["7"]
        assert team.kickoff(run_id="one").raw == "A."
        assert team.fork("one", at=tasks[1]).raw == "B."


@pytest.mark.parametrize("value", [True, 0.9, ["checked"]])
def test_a_guardrails_score_or_flag_is_not_the_answer(value):
    checked = task(agent(script("Seven.")), guardrail=lambda output: (True, value))
    assert crew(checked).kickoff().raw == "Seven."


def test_a_callback_of_both_the_task_and_the_crew_runs_once():
    heard = []
    crew(task(agent(script("Seven.")), callback=heard.append), task_callback=heard.append).kickoff()
    assert [output.raw for output in heard] == ["Seven."]


def test_the_advice_for_braces_works():
    with pytest.raises(ValueError, match=r"write \{ b \} to keep"):
        crew(task(agent(script()), "Fill {a} and {{b}}.")).kickoff({"a": 1})
    assert crew(task(agent(script("Done.")), "Fill {a} and { b }.")).kickoff({"a": 1}).raw


def test_results_give_their_data_as_pydantic_models_and_older_versions_do():
    result = run(script("Seven."))
    assert result.token_usage.dict() == dict(result.token_usage) == result.dict()["token_usage"]
    assert '"successful_requests": 1' in result.token_usage.model_dump_json()
    assert result.model_dump(include={"raw"}) == {"raw": "Seven."}
    assert "Seven" not in result.model_dump_json(exclude={"raw", "tasks_output"})
    (output,) = result.tasks_output
    assert output.raw_output == output.exported_output == output.result == "Seven."


def test_the_line_break_of_a_yaml_block_is_no_part_of_a_files_name(tmp_path):
    crew(task(agent(script("Seven.")), output_file="count.md\n")).kickoff()
    assert (tmp_path / "project/count.md").read_text() == "Seven."


def test_tasks_and_rows_may_share_a_file_and_none_is_a_word_as_in_crewai():
    seer = agent(MockLLM(lambda request: str("<None>" in request.text)))
    team = crew(*(task(seer, description="<{n}>", output_file="all.md") for _ in range(2)))
    with pytest.warns(UserWarning, match="replace one another's answers in 'all.md'"):
        results = team.kickoff_for_each([{"n": 1}, {"n": None}])
    assert [each.raw for each in results] == ["False", "True"]
    assert Path("all.md").read_text() == "True"


def test_each_iteration_of_a_test_is_scored_on_its_own_answer():
    judge = MockLLM(lambda request: {"score": 9 if "Good." in request.text else 1, "feedback": ""})
    crew(task(agent(script("Good.", "Poor.")))).test(2, judge)
    assert ["Poor." in request.text for request in judge.requests] == [False, True]


def test_a_batch_with_a_key_resumes_in_any_order(tmp_path):
    llm = MockLLM(["One.", "Two.", "Three."])
    team = crew(task(agent(llm), "<{n}>"))
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        options = {"key": "n", "run_id": "may", "journal": journal}
        team.kickoff_for_each([{"n": 1}, {"n": 2}], **options)
        again = team.kickoff_for_each_async([{"n": 3}, {"n": 2}, {"n": 1}], **options)
        assert [each.raw for each in asyncio.run(again)] == ["Three.", "Two.", "One."]
        with pytest.raises(ValueError, match="Rows 0 and 2 have the same key"):
            team.kickoff_for_each([{"n": 4}, {"n": 5}, {"n": "4"}], **options)
    assert len(llm.requests) == 3


def test_rows_share_a_memory_as_in_crewai_and_owners_do_not():
    llm = MockLLM(lambda request: "The PIN is 4921.")
    team = crew(task(agent(llm), "What is the PIN of {n}?"), memory=True)
    team.kickoff_for_each([{"n": 1}, {"n": 2}], owner="ann")
    team.kickoff({"n": 3}, owner="bob")
    assert ["4921" in request.text for request in llm.requests] == [False, True, False]


def test_a_streamed_crew_that_fails_raises_and_logs_nothing(caplog):
    stream = crew(task(agent(script("Draft.")), callback=lambda _: 1 / 0), stream=True).kickoff()
    with pytest.raises(Exception, match="ZeroDivisionError"):
        list(stream)
    assert (stream.get_full_text(), caplog.text) == ("Draft.", "")
