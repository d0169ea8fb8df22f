import asyncio
import copy
import dataclasses
import gc
import os
import pickle
import random
import shutil
import subprocess
import sys
import weakref
from html.parser import HTMLParser

import pytest

from crewai_py import (
    LLM,
    Agent,
    CancelToken,
    ConfigError,
    Crew,
    Flow,
    Limits,
    ModelError,
    RunNotFound,
    Task,
    tool,
)
from crewai_py.compat.agent import Agent as CrewAIAgent
from crewai_py.compat.crew import Crew as CrewAICrew
from crewai_py.compat.task import Task as CrewAITask
from crewai_py.flow import listen, start
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply
from crewai_py.observe import RunReport
from crewai_py.schema import to_json
from crewai_py.testing import MockLLM, ToolCall
from tests.observe import report_runs as runs
from tests.observe.report_runs import MARKUP, outcome
from tests.support.model_server import error, model_server
from tests.support.shared import ROOT


class Page(HTMLParser):
    """A report's text, by the id of the heading or card that it comes under."""

    def __init__(self, html):
        super().__init__()
        self.html, self.parts, self.tags, self.targets, self.cause = html, {}, set(), set(), None
        self._part = None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self._part = attrs.get("id", self._part)
        if "href" in attrs:
            self.targets.add(attrs["href"].removeprefix("#"))
        if attrs.get("class") == "go":
            self.cause = attrs["href"][1:]
        self.handle_data(" ")

    def handle_data(self, data):
        self.parts[self._part] = self.parts.get(self._part, "") + data

    def __getitem__(self, part):
        return " ".join(self.parts[part].split())

    def cards(self, word=""):
        return [self[p] for p in self.parts if p and p[1:].isdigit() and word in self[p]]


def page_of(*source):
    page = Page(RunReport(*source).html)
    assert page.targets <= page.parts.keys()
    return page


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    with SQLiteJournal(tmp_path_factory.mktemp("report") / "runs.db") as journal:
        yield journal


@pytest.fixture
def recorded(journal, request):
    return {"journal": journal, "run_id": request.node.name}


@pytest.fixture
def both(recorded):
    """Runs once, and gives the page from the result and the one from the journal."""
    return lambda run: [page_of(run(**recorded)), page_of(*recorded.values())]


def test_a_parallel_crew_shows_its_calls_facts_and_tokens(recorded):
    result = runs.parallel(**recorded)
    for page in (page_of(result), page_of(*recorded.values())):
        top = page["outcome"]
        assert f"9 model calls · 5 tool calls · {result.token_usage.total_tokens} tokens" in top
        assert "Answer Sell in France" in top
        assert "price failed in Spain Warning: The tool 'price' raised LookupError." in top
        assert "prize refused in Italy There is no tool named 'prize'" in top
        assert [card.split()[2] for card in page.cards(" task ")][:3] == [
            "France",
            "Spain",
            "Italy",
        ]
        assert page["facts"].count("Honey costs 9 euros") == 3
        writer = result.usage_by_agent["Writer"]
        assert (
            f"Writer qwen3:8b 1 {writer.prompt_tokens} {writer.completion_tokens}" in page["tokens"]
        )
        assert "good honey" in page["inputs"]
        for text in ("You are Writer", "Say where to sell.", "Reply Sell in France"):
            assert text in page.cards("model qwen3:8b")[-1]


def test_a_failed_call_is_the_cause_and_shows_its_prompt(both):
    from_result, from_journal = both(runs.failed)
    for page in (from_result, from_journal):
        assert "Why it failed ModelError: The server is overloaded" in page["outcome"]
        assert "model mock failed" in page[page.cause]
        assert "Order more lamps." in page[page.cause]
    assert "Twelve." in from_result[from_result.cause]
    assert "[The answers of: Count]" in from_journal[from_journal.cause]


def test_a_rejected_answer_is_beside_the_error(both):
    for page in both(runs.rejected):
        assert "GuardrailError" in page["outcome"]
        assert "Lots." in page["outcome"]
        assert "task Count failed" in page[page.cause]
        assert len(page.cards("check has_figure rejected")) == 2


def test_a_flow_shows_its_steps_its_own_calls_and_where_it_raised(both):
    pages = both(runs.flow)
    for page in pages:
        assert "KeyError: 'printer'" in page["outcome"]
        assert "step publish failed" in page[page.cause]
        assert "Reply Bees." in page.cards("Name a topic.")[0]
        assert "Returned A poem on bees." in page.cards("step write")[0]
    assert "report_runs.py" in pages[0]["outcome"]
    assert "in publish" in pages[0]["outcome"]
    assert "in outcome" not in pages[0]["outcome"]


def test_a_group_of_errors_shows_its_members_and_where_the_first_was_raised():
    async def fetch():
        raise ValueError("No such lamp.")

    class Fetching(Flow):
        @start()
        async def all_at_once(self):
            async with asyncio.TaskGroup() as group:
                group.create_task(fetch())

    with pytest.raises(ExceptionGroup) as caught:
        Fetching().kickoff()
    top = page_of(caught.value)["outcome"]
    assert "ValueError: No such lamp." in top
    assert "in fetch" in top


def test_a_flow_that_goes_on_shows_what_failed_and_what_its_crews_gave(both):
    class Two(Flow):
        @start()
        def good(self):
            return Agent("Poet", llm=MockLLM(["A poem. " * 400])).kickoff("Write.")

        @start()
        def bad(self):
            raise ValueError("no ink")

    def run(**options):
        flow = Two(fail_fast=False)
        flow.kickoff(**options)
        return flow.output

    for page in both(run):
        assert "step bad failed ValueError: no ink" in page["outcome"]
        assert page["outcome"].count("A poem.") == 400
        assert "Returned A poem." in page.cards("step good")[0]


def test_a_pause_then_a_decision_then_the_rest(journal, recorded):
    pause = runs.paused(**recorded)
    for page in (page_of(pause), page_of(*recorded.values())):
        for text in ("Waiting for a person", "refund", '"amount": 250', pause.pending[0].id):
            assert text in page["outcome"]
        assert "decision approval paused" in page[page.cause]
    journal.decide(pause.run_id, pause.pending[0], False, by="Ada", feedback="Too much.")
    assert "None of its own requests is open" in page_of(*recorded.values())["outcome"]
    for page in (page_of(runs.paused(**recorded)), page_of(*recorded.values())):
        assert "Answer Settled." in page["outcome"]
        assert "approval denied" in page["approvals"]
        assert "Ada Too much." in page["approvals"]
        assert "1 problem on the way" in page["outcome"]
        assert "Too much." in page.cards("tool refund refused")[0]


def test_a_resumed_run_keeps_its_first_failure_and_its_result_points_to_the_journal(recorded):
    runs.failed(**recorded)
    resumed = page_of(runs.failed("Ordered.", **recorded))
    assert "restored from the journal" in resumed["outcome"]
    assert "Answer Twelve." in resumed.cards("task Count restored")[0]
    whole = page_of(*recorded.values())
    assert "1 problem on the way" in whole["outcome"]
    assert "Earlier attempt: ModelError: The server is overloaded" in whole["outcome"]
    assert whole.cards(" failed ") == []


def test_a_resume_with_a_changed_task_points_to_that_task(recorded):
    agent = Agent("A", llm=MockLLM([ModelError("Broken.")]))
    outcome(Crew([agent], [Task("Old.", name="Write")]), **recorded)
    page = page_of(outcome(Crew([agent], [Task("New.", name="Write")]), **recorded))
    assert "task Write failed" in page[page.cause]
    assert "'description' is not as recorded" in page[page.cause]


def test_a_failure_is_told_from_the_work_that_it_stopped(both):
    async def never(request):
        await asyncio.Event().wait()

    def run(**options):
        agent = Agent("A", llm=MockLLM({"Slow": [never], "Bad": [ModelError("Broken.")]}))
        tasks = [Task(name, name=name, async_execution=True) for name in ("Slow", "Bad")]
        return outcome(Crew([agent], tasks), **options)

    for page in both(run):
        assert "task Bad failed › model mock failed" in page["outcome"]
        assert page.cards("task Slow stopped")
        assert "Slow" not in page["problems"]


def test_a_crew_that_goes_on_shows_the_failed_and_the_skipped_task(both):
    def run(**options):
        agent = Agent("A", llm=MockLLM([ModelError("Broken."), "Fine."]))
        first = Task("One.", name="One")
        tasks = [first, Task("Two.", name="Two", context=[first]), Task("Three.", context=[])]
        return Crew([agent], tasks, fail_fast=False).kickoff(**options)

    for page in both(run):
        assert "Error ModelError: Broken." in page.cards("task One failed")[0]
        assert "since 'One' gave no answer" in page.cards("task Two skipped")[0]
        assert "Earlier attempt" not in page.html


def test_a_limit_shows_the_calls_that_used_it_up(both):
    def run(**options):
        agent = Agent("A", llm=MockLLM(lambda _: ToolCall("serch", {})), tools=[tool(os.getcwd)])
        return outcome(Crew([agent], [Task("Go.")], limits=Limits(model_calls=2)), **options)

    for page in both(run):
        assert "LimitExceeded" in page["outcome"]
        assert "There is no tool named 'serch'" in page["outcome"]


def test_a_coworker_is_shown_inside_the_call_that_asked_it(both):
    def run(**options):
        call = ToolCall("delegate_to_coworker", {"coworker": "Expert", "request": "Why?"})
        boss = Agent("Boss", llm=MockLLM([call, "Done."]), allow_delegation=True)
        expert = Agent("Expert", llm=MockLLM(["Because."]))
        return Crew([boss, expert], [Task("Ask.", agent=boss)]).kickoff(**options)

    for page in both(run):
        assert "problem" not in page["outcome"]
        assert "delegate_to_coworker ›" in page.cards("Reply Because.")[0]
        assert "Expert mock 1" in page["tokens"]


def test_a_run_under_way_and_then_cancelled_shows_the_tool_that_it_is_in(recorded):
    token, pages = CancelToken(), []

    @tool
    async def pay() -> str:
        """Pay."""
        pages.append(await asyncio.to_thread(page_of, *recorded.values()))
        token.cancel()
        await asyncio.Event().wait()

    agent = Agent("A", llm=MockLLM([ToolCall("pay", {})]), tools=[pay])
    stop = outcome(agent, "Pay.", cancel=token, **recorded)
    assert "still going" in pages[0]["outcome"]
    assert "tool pay running" in pages[0][pages[0].cause]
    for page in (page_of(stop), page_of(*recorded.values())):
        assert "tool pay stopped" in page[page.cause]
        assert "its outcome is unknown" in page["problems"]


CRASH = """
import os, sys
from crewai_py import Agent, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall

@tool
def pay(amount: int) -> str:
    "Pay."
    os._exit(9)

agent = Agent("A", llm=MockLLM([ToolCall("pay", {"amount": 250})]), tools=[pay])
agent.kickoff("Pay.", journal=SQLiteJournal(sys.argv[1]), run_id="r")
"""


@pytest.mark.slow
def test_after_a_crash_the_call_in_doubt_is_the_cause(tmp_path):
    crashed = subprocess.run([sys.executable, "-c", CRASH, tmp_path / "runs.db"], cwd=ROOT)
    assert crashed.returncode == 9
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        page = page_of(journal, "r")
    assert "its process ended" in page["outcome"]
    for text in ("tool pay in doubt", "It may have done its work", '"amount": 250'):
        assert text in page[page.cause]


def test_an_unusable_reply_is_shown_as_it_came():
    replies = [Reply("<think>Hm", reasoning="Let me see."), "Fine."]
    page = page_of(Agent("A", llm=MockLLM(replies)).kickoff("Go."))
    assert "Reasoning Let me see. Reply <think>Hm" in page.cards("unusable")[0]
    assert "The first message is as in step 2" in page.cards("Reply Fine.")[0]


def test_markup_is_text_everywhere(both):
    for page in both(runs.hostile):
        assert page.tags.isdisjoint({"script", "img"})
        assert "<b>bold" not in page.html
        for part in ("outcome", "problems", "approvals", "facts", "tokens", "inputs"):
            assert MARKUP in page[part]
        assert page.cards(f"Reply {MARKUP} \ufffd \ufffd")


def test_keys_and_deps_are_not_in_it_and_deps_are_not_kept_alive(recorded):
    class Deps:
        password = "hunter2"

    deps, key = Deps(), "sk-secret-0123456789"
    with model_server([error(401, f"Wrong key {key}")]) as server:
        agent = Agent("A", llm=LLM("openai/fake", base_url=f"{server.url}/v1", api_key=key))
        html = RunReport(outcome(agent, "Hi.", deps=Deps(), **recorded)).html
    result = Agent("A", llm=MockLLM(["Hello."])).kickoff("Hi.", deps=deps)
    for text in (html, RunReport(*recorded.values()).html, str(pickle.dumps(result))):
        assert "Hi." in text
        assert key not in text
        assert "Deps" not in text
    alive = weakref.ref(deps)
    del deps
    gc.collect()
    assert alive() is None


def test_prompts_travel_with_a_pickle_or_a_copy_but_not_as_data():
    result = Agent("A", backstory="Born at sea.", llm=MockLLM(["Hi."])).kickoff("Go.")
    html = RunReport(result).html
    assert "Born at sea." in html
    for same in (result, pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert RunReport(same).html == html
    for data in (to_json(result), dataclasses.asdict(result), vars(result), result):
        assert "Born at sea." not in repr(data)


def test_a_result_in_crewai_s_shape_has_a_report_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    agent = CrewAIAgent(role="A", goal="G", backstory="Born at sea.", llm=MockLLM(["Hi."]))
    task = CrewAITask(description="Go.", expected_output="A word.", agent=agent)
    result = CrewAICrew(agents=[agent], tasks=[task]).kickoff()
    assert page_of(result).cards("Born at sea.")
    assert "Hi." in result._repr_html_()


@pytest.mark.slow
def test_the_page_the_result_and_the_journal_grow_in_line_with_the_run(journal):
    def sizes(tasks):
        run_id = f"chain-{tasks}"
        result = runs.chain(tasks, journal=journal, run_id=run_id)
        texts = RunReport(result).html, RunReport(journal, run_id).html, journal.export(run_id)
        return [*map(len, texts), len(pickle.dumps(runs.long(4 * tasks)))]

    for small, large in zip(sizes(15), sizes(45), strict=True):
        assert large < 3.6 * small  # The square would be 9 times.


@pytest.mark.parametrize("seed", range(5))
def test_no_line_of_a_prompt_is_lost_to_the_folding_of_repeats(seed):
    chance = random.Random(seed)
    lines = [f"line{n}:{'x' * chance.randrange(300)}." for n in range(40)] + ["", ""]
    starts = [chance.randrange(30) for _ in range(8)]
    prompts = ["\n".join(lines[n : n + 15] + chance.sample(lines, 5)) for n in starts]
    llm = MockLLM(lambda _: "Yes.")

    class Asks(Flow):
        @start()
        def ask(self):
            return [llm.call(prompt) for prompt in prompts]

        @listen(ask)
        def end(self):
            pass

    (flow := Asks()).kickoff()
    page = page_of(flow.output)
    assert "characters, as in step" in page.html
    shown = ""
    for prompt, card in zip(prompts, page.cards("model mock"), strict=True):
        shown += card
        assert all(line in shown for line in prompt.split())


def test_a_huge_text_keeps_its_start_and_its_end():
    page = page_of(Agent("A", llm=MockLLM([f"Start{'x' * 2_000_000}End"])).kickoff("Go."))
    assert len(page.html) < 400_000
    assert "1,900,008 characters left out" in page["outcome"]
    assert "Startx" in page["outcome"]
    assert "xEnd" in page["outcome"]


def test_every_run_of_the_first_format_s_sample_opens(tmp_path):
    sample = shutil.copy(ROOT / "tests/durable/samples/journal-1.db", tmp_path)
    with SQLiteJournal(sample) as journal:
        pages = {run.run_id: (run, page_of(journal, run.run_id)) for run in journal.runs()}
    assert any(page.cards("New in the prompt") for _, page in pages.values())
    for run, page in pages.values():
        assert run.status in page["outcome"]
        assert f"{run.token_usage.total_tokens:,} token" in page["outcome"]


def test_a_fork_and_a_batch_say_where_the_rest_is(journal):
    tasks = [Task("One.", name="One"), Task("Two.", name="Two")]
    crew = Crew([Agent("A", llm=MockLLM(lambda r: f"{r.task} done."))], tasks, journal=journal)
    fork = crew.fork(crew.kickoff(run_id="source").run_id, at=tasks[1])
    page = page_of(journal, fork.run_id)
    assert "a fork of the run 'source'" in page["outcome"]
    assert "One done." in page.cards("task One restored")[0]
    batch = crew.kickoff_for_each([{"n": 1}], run_id="rows")
    assert "journal.runs(batch='rows')" in page_of(journal, "rows")["outcome"]
    assert page_of(batch[0].output).cards("Two done.")


def test_what_is_not_a_run_is_refused_with_the_fix(journal, tmp_path):
    result = runs.chain(1, journal=journal, run_id="hers", owner="ada")
    with pytest.raises(ConfigError, match=r"this str holds no run.*flow\.output"):
        RunReport("A flow's answer.")
    with pytest.raises(ConfigError, match="the id of a run"):
        RunReport(journal)
    with pytest.raises(ConfigError, match="A result needs neither"):
        RunReport(result, "report.html")
    with pytest.raises(RunNotFound):
        RunReport(journal, "hers", owner="bob")
    with pytest.raises(ConfigError, match="Cannot save to"):
        RunReport(result).save(tmp_path)
    assert "ConfigError: No topic." in page_of(ConfigError("No topic."))["outcome"]


def test_it_is_saved_as_utf8_for_its_owner_alone(tmp_path):
    report = RunReport(Agent("Café", llm=MockLLM(["蜂蜜"])).kickoff("Go."))
    path = report.save(str(tmp_path / "new" / "run.html"))
    assert path.read_bytes().decode() == report.html
    assert os.name == "nt" or path.stat().st_mode & 0o777 == 0o600


def test_results_show_in_a_notebook_with_nothing_that_could_leak_into_it():
    crew, flow = runs.parallel(), runs.flow().partial
    hostile = Agent(MARKUP, llm=MockLLM([f"{MARKUP}\ud83d"])).kickoff("Go.")
    expected = [
        (crew, "Spain Analyst completed"),
        (crew.tasks_output[1], "Failed: The tool price failed"),
        (flow, "publish failed 0 KeyError: 'printer'"),
        (hostile, MARKUP),
        (runs.chain(33), "and 3 more rows"),
    ]
    for output, text in expected:
        page = Page(output._repr_html_().encode().decode())
        assert text in page[None]
        assert page.tags <= {"div", "pre", "table", "tr", "th", "td"}
    assert Page(RunReport(hostile)._repr_html_()).tags == {"iframe"}


@dataclasses.dataclass
class Lamp:
    name: str
    watts: int = 40


def brighten(output):
    output.value.watts = 60
    return True


@pytest.mark.parametrize(
    ("output_type", "guardrail", "replaced_by"),
    [
        (None, lambda output: True, None),
        (None, lambda output: (True, output.raw), None),
        (None, lambda output: (True, output), None),
        (None, lambda output: (True, "Gone."), "Gone."),
        (Lamp, lambda output: True, None),
        (Lamp, lambda output: (True, output.raw), None),
        (Lamp, lambda output: (True, output.value), None),
        (Lamp, brighten, '{ "name": "Luna", "watts": 60 }'),
    ],
)
def test_a_guardrail_is_said_to_replace_an_answer_only_if_it_did(
    output_type, guardrail, replaced_by, both
):
    task = Task("Name a lamp.", output_type=output_type, guardrail=guardrail)
    crew = Crew([Agent("Clerk", llm=MockLLM(['{"name": "Luna"}']))], [task])
    for page in both(crew.kickoff):
        (card,) = page.cards(" check ")
        assert (card.partition("Replaced by ")[2] or None) == replaced_by
