"""Crews on a real model. The jobs are small enough for one of 1.7B parameters."""

from dataclasses import dataclass

import pytest

from crewai_py import Agent, Crew, Limits, Process, Task, grounded
from tests.llm.test_live import MODEL, URL
from tests.project.programs import python
from tests.support.model_server import client

pytestmark = pytest.mark.live

LIMITS = Limits(model_calls=10)  # A confused model fails its test soon.


def model(api="ollama"):
    return client(api, URL, MODEL, temperature=0, max_tokens=200)


def stock(product: str) -> str:
    """Get the number of units of a product in stock."""
    return f"{412 if 'lamp' in product.lower() else 0} units in stock"


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def clerk(api="ollama", tools=(stock, multiply), **options):
    return Agent("Clerk", "Answer questions", llm=model(api), tools=tools, **options)


def results(output):
    return [trace.output for trace in output.tool_traces if not trace.failed]


def test_the_main_example_finds_ollama_and_reports_on_the_file(tmp_path):
    done = python("-m", "examples.report", cwd=tmp_path, timeout=900, OLLAMA_HOST=URL)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("Model: Ollama(")
    [file] = tmp_path.glob("reports/*/report.md")
    report = file.read_text(encoding="utf-8")
    assert "| Desk lamp | 3 | 4.67 |" in report
    assert all(f"## {name}" in report for name in ("Desk lamp", "Office chair", "Bookshelf"))
    assert "## Notes" not in report


@pytest.mark.parametrize("mode", ["native", "react", "json"])
@pytest.mark.parametrize(
    ("question", "answer"),
    [("How many lamps are in stock?", "412"), ("What is 1234 times 567?", "699678")],
    ids=["stock", "multiply"],
)
def test_an_agent_picks_the_right_tool_and_uses_its_result(mode, question, answer):
    output = clerk(tool_mode=mode).kickoff(question, limits=LIMITS)
    assert any(answer in result for result in results(output))
    assert answer in output.raw.replace(",", "")


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
def test_a_tools_result_reaches_the_next_task_in_every_format(api):
    count = Task("How many {product} are in stock?", agent=clerk(api, tool_mode="native"))
    writer = Agent("Writer", llm=model(api))
    tell = Task("Tell a customer how many {product} are in stock, in one sentence.", agent=writer)
    output = Crew(tasks=[count, tell], limits=LIMITS).kickoff({"product": "lamps"})
    assert "412 units in stock" in results(output)
    assert "412" in output.raw
    assert all(usage.total_tokens > 0 for usage in output.usage_by_task.values())


@dataclass
class Person:
    name: str
    age: int


@dataclass
class Stock:
    units: int


def test_an_answer_comes_as_its_type():
    output = clerk(tools=()).kickoff("Who is this? Maria is 41 years old.", output_type=Person)
    assert output.value == Person("Maria", 41)


def test_a_typed_answer_can_come_from_a_tool():
    output = clerk(tool_mode="react").kickoff(
        "How many lamps are in stock?", output_type=Stock, limits=LIMITS
    )
    assert output.value == Stock(412)


def test_a_rejected_answer_is_corrected_by_the_feedback():
    drafts = []

    def names_the_river(output):
        drafts.append(output.raw)
        return "Seine" in output.raw or (False, "Also say that the city lies on the Seine.")

    question = "What is the capital of France? Answer in one short sentence."
    output = clerk(tools=()).kickoff(question, guardrails=[names_the_river])
    assert "Seine" not in drafts[0]
    assert "Paris" in output.raw
    assert "Seine" in output.raw


def test_a_manager_gives_a_task_to_the_agent_who_can_do_it():
    poet = Agent("Poet", "Write poems", llm=model())
    keeper = Agent(
        "Stock keeper", "Tell how many units are in stock", llm=model(), tools=[stock, multiply]
    )
    task = Task("How many lamps are in stock?", guardrail=grounded())
    output = Crew(
        [poet, keeper],
        [task],
        process=Process.hierarchical,
        manager_llm=model(),
        limits=Limits(model_calls=20),
    ).kickoff()
    assert "412" in output.raw
    assert {trace.agent for trace in output.tool_traces} == {"Stock keeper"}
    assert output.usage_by_agent["Manager"].successful_requests >= 2  # It chose, and it checked.


@pytest.mark.parametrize("mode", ["native", "react", "json"])
def test_streamed_tokens_spell_the_answer_and_no_markup(mode):
    stream = clerk(tool_mode=mode).kickoff_stream("How many lamps are in stock?", limits=LIMITS)
    tokens = []
    for event in stream:
        if event.type == "discard":
            tokens.clear()
        elif event.type == "token":
            tokens.append(event.text)
    assert "".join(tokens) == stream.result.raw
    assert len(tokens) > 1
    assert "412" in stream.result.raw
    assert "Action" not in stream.result.raw


def test_the_documents_example_answers_and_names_its_sources(tmp_path):
    env = {"MODEL": f"ollama/{MODEL}", "OLLAMA_HOST": URL}
    done = python("-m", "examples.ask_documents", cwd=tmp_path, timeout=900, **env)
    answers = [line for line in done.stdout.splitlines() if line.startswith("A: ")]
    assert [
        figure in answer for figure, answer in zip(("28", "22", "14"), answers, strict=True)
    ] == [True] * 3
    assert "from handbook/offices.csv, row 3" in done.stdout


def test_an_agent_remembers_for_one_owner_alone():
    agent = clerk(tools=(), memory=True)
    agent.kickoff("My dog is called Biscuit.", owner="ann")
    answers = [agent.kickoff("What is my dog called?", owner=who).raw for who in ("ann", "bob")]
    assert ["Biscuit" in answer for answer in answers] == [True, False]
