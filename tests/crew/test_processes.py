"""Waves, stages, conditions, delegation and the manager."""

import asyncio
import random
import threading
import time

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    Fact,
    ModelError,
    OutputError,
    Process,
    Stage,
    Task,
    ToolContext,
    tool,
)
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes

DOWN = ModelError("Down.")


def parallel(name, **options):
    return Task(f"Do {name}.", name=name, async_execution=True, **options)


def statuses(result):
    return {output.name: output.status for output in result.tasks_output}


def seeded_run(seed, workers):
    rng = random.Random(seed)

    async def shuffle():
        for _ in range(rng.randrange(12)):
            await asyncio.sleep(0)

    @tool(cache=True)
    async def look(ctx: ToolContext, n: int):
        await shuffle()
        ctx.warn(f"{ctx.task} looked after {len(ctx.facts)} facts")
        return [Fact(f"item {n}"), Fact("common to all")]

    async def model(request):
        await shuffle()
        if request.messages[-1].answers:
            return f"{request.task} saw {len(request.text)}"
        return ToolCall("look", {"n": int(request.task[1:]) % 12})

    llm = MockLLM(model, native_tools=True)
    links = {n: [f"t{n - 20}", "t29"] for n in range(20, 25)}
    tasks = [parallel(f"t{n}", context=links.get(n)) for n in range(30)] + [
        Task("Sum.", name="t30")
    ]
    result = Crew([Agent("A", llm=llm, tools=[look])], tasks, max_workers=workers).kickoff(
        run_id="r"
    )
    return result, sorted((request.task, request.text) for request in llm.requests)


@pytest.mark.parametrize("seeds", [2, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("workers", [1, 3, 8])
def test_30_parallel_tasks_give_the_same_run_whatever_the_timing(workers, seeds):
    expected, prompts = seeded_run(-1, workers=0)
    assert (len(expected.facts), len(expected.warnings), len(prompts)) == (13, 25, 62)
    for seed in range(seeds):
        assert seeded_run(seed, workers) == (expected, prompts)


@pytest.mark.parametrize(
    ("staged", "workers", "peak"),
    [(False, None, 8), (False, 3, 3), (False, 0, 12), (True, None, 12)],
)
def test_how_many_tasks_run_at_once(staged, workers, peak):
    running, seen = set(), []

    async def model(request):
        running.add(request.task)
        await asyncio.sleep(0.01)
        seen.append(len(running))
        running.remove(request.task)
        return "ok"

    tasks = [parallel(str(n)) for n in range(12)]
    shape = {"stages": [Stage("all", tasks)]} if staged else {"tasks": tasks}
    Crew([Agent("A", llm=MockLLM(model))], max_workers=workers, **shape).kickoff()
    assert max(seen) == peak


def test_fault_25_two_async_tasks_on_one_agent_do_not_see_each_other():
    script = {
        "a": [ToolCall("echo", {"text": "<a>"}), "A"],
        "b": [ToolCall("echo", {"text": "<b>"}), "B"],
    }
    llm = MockLLM(script | {"c": ["C"]})
    agent = Agent("One", llm=llm, tools=[tool(lambda text: text, name="echo")])
    result = Crew(
        [agent], [parallel("a"), parallel("b"), Task("c", name="c")], process=Process.dag
    ).kickoff()
    assert [output.raw for output in result.tasks_output] == ["A", "B", "C"]
    assert not any("<a>" in r.text and "<b>" in r.text for r in llm.requests)
    assert "## a\nA\n\n## b\nB" in llm.requests[-1].text


def test_failing_fast_cancels_model_calls_but_waits_for_tools_that_started():
    started, log = threading.Event(), []

    def pay():
        started.set()
        time.sleep(0.1)
        log.append("paid")

    async def fail(_):
        await asyncio.to_thread(started.wait)
        return DOWN

    script = {"pays": [ToolCall("pay")], "hangs": [lambda _: asyncio.sleep(60)], "fails": [fail]}
    llm = MockLLM(script)
    tasks = [parallel(name) for name in (*script, "queued")]
    with pytest.raises(ModelError) as caught:
        Crew([Agent("A", llm=llm, tools=[pay])], tasks, max_workers=3).kickoff()
    assert log == ["paid"]
    assert [trace.tool for trace in caught.value.partial.tool_traces] == ["pay"]
    assert len(llm.requests) == 3


def test_without_fail_fast_only_dependents_are_skipped_and_it_shows():
    llm = MockLLM({"a": [ModelError("Down.")], "b": ["B"], "e": ["E"]})
    tasks = [
        parallel("a"),
        parallel("b"),
        parallel("c", context=["a"]),
        parallel("d", context=["c"]),
    ]
    result = Crew([Agent("A", llm=llm)], [*tasks, Task("e", name="e")], fail_fast=False).kickoff()
    assert list(statuses(result).values()) == [
        "failed",
        "completed",
        "skipped",
        "skipped",
        "completed",
    ]
    assert isinstance(result.tasks_output[0].error, ModelError)
    assert [warning.split(" ")[2] for warning in result.warnings] == ["'a'", "'c'", "'d'"]
    assert result.raw == "E"


def test_a_run_with_no_answer_at_all_raises_even_without_fail_fast():
    with pytest.raises(ModelError):
        Crew(
            [Agent("A", llm=MockLLM([ModelError("Down.")]))], [Task("a")], fail_fast=False
        ).kickoff()


def test_an_optional_stage_may_fail_and_its_rejected_text_goes_nowhere():
    llm = MockLLM({"core": ["CORE"], "extra": ["LEAK"], "more": ["MORE"], "last": ["done"]})
    extra = Task("x", name="extra", guardrail=lambda _: False, guardrail_max_retries=0)
    stages = [
        Stage("gather", [Task("c", name="core")]),
        Stage("enrich", [extra, Task("m", name="more")], optional=True),
        Stage("write", [Task("w", name="last", context=["core", "extra", "more"])]),
    ]
    result = Crew([Agent("A", llm=llm)], stages=stages, process=Process.staged).kickoff()
    assert (statuses(result)["extra"], result.raw, len(result.warnings)) == ("failed", "done", 1)
    assert "CORE\n\n## more\nMORE" in llm.requests[-1].text
    assert "LEAK" not in llm.requests[-1].text


def test_a_required_stage_that_fails_ends_the_run():
    stages = [Stage("one", [Task("a")]), Stage("two", [Task("b")])]
    with pytest.raises(ModelError):
        Crew([Agent("A", llm=MockLLM([ModelError("Down.")]))], stages=stages).kickoff()


@pytest.mark.parametrize(("first", "status"), [("urgent", "completed"), ("calm", "skipped")])
def test_a_condition_decides_on_the_previous_output(first, status):
    llm = MockLLM({"Task 1": [first], "alarm": ["rang"], "Task 3": ["end"]})
    alarm = Task("Ring.", name="alarm", condition=lambda output, ctx: output.raw == ctx.deps)
    tasks = [Task("Look."), alarm, Task("Close.", context=[alarm])]
    result = Crew([Agent("A", llm=llm)], tasks).kickoff(deps="urgent")
    assert (statuses(result)["alarm"], result.raw, result.warnings) == (status, "end", [])


def ask(coworker, request="Help me."):
    return ToolCall("delegate_to_coworker", {"coworker": coworker, "request": request})


@both_modes
def test_a_delegates_answer_facts_and_usage_come_back(native):
    def lookup():
        return Fact("Oslo has 700,000 people", "SSB")

    script = {"Writer": [ask(' "senior  RESEARCHER"\n'), "Done."]}
    llm = MockLLM(script | {"Senior Researcher": [ToolCall("lookup"), "Many."]}, native)
    writer = Agent("Writer", llm=llm, allow_delegation=True)
    researcher = Agent("Senior Researcher\n", "Find figures", llm=llm, tools=[lookup])
    result = Crew([writer, researcher], [Task("Write.", name="t")]).kickoff()
    assert [(t.tool, t.agent) for t in result.tool_traces] == [
        ("lookup", "Senior Researcher"),
        ("delegate_to_coworker", "Writer"),
    ]
    (fact,) = result.facts
    assert (fact.agent, fact.task, fact.step) == (
        "Senior Researcher",
        "t",
        result.tool_traces[0].step,
    )
    assert result.usage_by_agent["Senior Researcher"].successful_requests == 2
    assert "Senior Researcher: Find figures" in llm.requests[0].text + repr(llm.requests[0].tools)
    assert "Many." in llm.requests[-1].text


def test_delegation_has_a_depth_limit_and_no_cycles():
    script = {"A": [ask("A"), ask("B"), "a"], "B": [ask("A"), ask("C"), "b"], "C": [ask("D"), "c"]}
    llm = MockLLM(script, native_tools=True)
    agents = [Agent(role, llm=llm, allow_delegation=True) for role in "ABCD"]
    result = Crew(agents, [Task("Go.")]).kickoff()
    refusals = [trace.output for trace in result.tool_traces if trace.failed]
    assert "Choose one of: B, C, D" in refusals[0]
    assert "Choose one of: C, D" in refusals[1]
    assert "no tool named" in refusals[2]
    llm.assert_finished()


def test_a_delegates_failure_is_told_to_the_asker_and_shown():
    llm = MockLLM({"A": [ask("B"), "alone"], "B": [ModelError("Down.")]})
    result = Crew([Agent("A", allow_delegation=True), Agent("B")], [Task("Go.")], llm=llm).kickoff()
    assert (result.raw, result.tool_traces[0].failed) == ("alone", True)
    assert result.warnings == ["A request to 'B' failed. The log has the cause."]


def test_two_agents_of_one_role_are_refused_where_work_goes_by_role():
    agents = [Agent("Analyst", allow_delegation=True), Agent("analyst ")]
    with pytest.raises(ConfigError, match="Two agents have the role"):
        Crew(agents, [Task("Go.")], llm=MockLLM([])).kickoff()


def test_two_tasks_of_a_wave_may_not_write_one_file(tmp_path):
    tasks = [parallel(name, output_file=tmp_path / "x") for name in "ab"]
    with pytest.raises(ConfigError, match="its own output_file"):
        Crew([Agent("A", llm=MockLLM([]))], tasks).kickoff()


APPROVED = {"approved": True}


def managed(script, task=None, **options):
    llm = MockLLM(script)
    agents = [Agent("Data Analyst", "Crunch numbers"), Agent("Copy Writer", "Write prose")]
    tasks = [Task("Report.", **task or {})]
    return Crew(agents, tasks, llm=llm, process="hierarchical", manager_llm=llm, **options), llm


@pytest.mark.parametrize(
    "choice",
    [
        {"assignments": [{"agent": "'copy_writer'"}]},
        {"agent": "COPY  WRITER"},
        "**Copy Writer**",
        "the writer",
    ],
)
def test_fault_29_the_manager_is_offered_the_workers_and_roles_match_loosely(choice):
    crew, llm = managed({"assign": [choice], "Copy Writer": ["Prose."], "review": [APPROVED]})
    result = crew.kickoff()
    assert (result.raw, result.tasks_output[0].agent) == ("Prose.", "Copy Writer")
    assert "- Data Analyst: Crunch numbers\n- Copy Writer: Write prose" in llm.requests[0].text
    assert result.usage_by_agent["Manager"].successful_requests == 2


def test_fault_29_a_miss_lists_the_workers_and_never_falls_to_the_first():
    crew, llm = managed({"assign": ["Intern"] * 3})
    with pytest.raises(OutputError, match="Choose one of: Data Analyst, Copy Writer"):
        crew.kickoff()
    assert "no coworker named 'Intern'" in llm.requests[1].text


def test_a_manager_splits_a_task_and_the_whole_meets_the_tasks_type():
    shares = [{"agent": "Data Analyst", "instructions": "Count."}, {"agent": "Copy Writer"}]
    script = {
        "assign": [{"assignments": shares}],
        "Data Analyst": ["<12>"],
        "Copy Writer": ["<hi>"],
    }
    script |= {"review": [APPROVED] * 2, "Manager": [{"n": 12}]}
    crew, llm = managed(script, {"output_type": dict[str, int]})
    assert crew.kickoff().value == {"n": 12}
    assert "Your part of this task: Count." in llm.requests[1].text
    assert "## Data Analyst\n<12>\n\n## Copy Writer\n<hi>" in llm.requests[-1].text


@pytest.mark.parametrize(
    ("split", "listed", "told"),
    [
        (False, ["Data Analyst", "Copy Writer"], {"Copy Writer": "Part 1."}),
        (False, ["Data Analyst"], {"Copy Writer": ""}),
        (True, [], {"Copy Writer": ""}),
        (
            True,
            ["Data Analyst", "Copy Writer"],
            {"Data Analyst": "Part 0.", "Copy Writer": "Part 1."},
        ),
    ],
)
def test_a_managers_list_counts_only_when_it_says_that_the_task_must_be_split(split, listed, told):
    shares = [{"agent": role, "instructions": f"Part {n}."} for n, role in enumerate(listed)]
    choice = {"skill": "x", "agent": "Copy Writer", "must_be_split": split, "assignments": shares}
    script = {"assign": [choice], "review": [APPROVED] * 2, "Manager": ["Both."]}
    crew, llm = managed(script | {"Data Analyst": ["12"], "Copy Writer": ["Hi."]})
    assert crew.kickoff().raw == ("Both." if len(told) > 1 else "Hi.")
    asked = (each for each in llm.requests if each.agent != "Manager")
    assert {each.agent: each.text.partition("this task: ")[2] for each in asked} == told
    order = list(llm.requests[0].output_schema["properties"])
    assert order == ["skill", "agent", "must_be_split", "assignments"]


@pytest.mark.parametrize(("verdicts", "answer"), [(1, "v2"), (2, "v3")])
def test_a_manager_sends_work_back_with_its_feedback(verdicts, answer):
    reviews = [{"approved": False, "feedback": "Shorter."}] * verdicts + [APPROVED]
    crew, llm = managed(
        {"assign": ["Analyst"], "Data Analyst": ["v1", "v2", "v3"], "review": reviews}
    )
    result = crew.kickoff()
    assert (result.raw, result.warnings) == (answer, [])
    assert "Shorter." in llm.requests[3].messages[-1].content


def test_a_manager_agent_only_checks_a_task_that_has_its_agent():
    llm = MockLLM({"Worker": ["done"], "Boss": [APPROVED]})
    boss, worker = Agent("Boss", backstory="Strict."), Agent("Worker")
    crew = Crew(
        [boss, worker],
        [Task("x", agent=worker)],
        llm=llm,
        process="hierarchical",
        manager_agent=boss,
    )
    assert crew.kickoff().raw == "done"
    assert (llm.requests[1].purpose, "Strict." in llm.requests[1].text) == ("review", True)


def test_a_manager_may_name_its_choice_in_a_sentence():
    llm = MockLLM({"assign": "I think the poet should do it.", "Poet": "A rhyme."})
    agents = [Agent("Poet"), Agent("Poetry Critic")]
    crew = Crew(agents, [Task("Rhyme.")], llm=llm, process="hierarchical", manager_llm=llm)
    crew.max_reviews = 0
    assert crew.kickoff().tasks_output[0].agent == "Poet"


@pytest.mark.parametrize(
    ("review", "is_approved"),
    [
        ("The note is fine.", True),
        ("Looks good, no changes needed.", True),
        ("No issues.", True),
        ("Good, but it lacks a date.", False),
        ("This isn't correct.", False),
        ("Unacceptable.", False),
        ("Bad. The correct answer is 42.", False),
    ],
)
def test_a_review_in_prose_is_a_verdict(review, is_approved):
    writer = MockLLM(["First.", "Second."])
    manager = MockLLM([review, "Approved."])
    task = Task("Write.", agent=Agent("Writer", llm=writer))
    result = Crew(tasks=[task], process="hierarchical", manager_llm=manager).kickoff()
    assert result.raw == ("First." if is_approved else "Second.")
    assert (review in writer.requests[-1].text) != is_approved


@pytest.mark.parametrize("review", ["Well, this is terrible.", "Far from acceptable."])
def test_a_review_in_other_prose_is_asked_for_again(review):
    manager = MockLLM([review, {"approved": False, "feedback": "Again."}, "Approved."])
    task = Task("Write.", agent=Agent("Writer", llm=MockLLM(["First.", "Second."])))
    result = Crew(tasks=[task], process="hierarchical", manager_llm=manager).kickoff()
    assert result.raw == "Second."
