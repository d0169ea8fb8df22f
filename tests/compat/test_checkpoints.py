"""Crews and agents that are built again from a checkpoint alone."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
from crewai import LLM, Agent, BaseLLM, CheckpointConfig, Crew
from crewai.events import ToolUsageFinishedEvent, crewai_event_bus
from crewai.project import CrewBase
from crewai.project import crew as crew_method
from crewai.state import JsonProvider, SqliteProvider
from crewai.tools import BaseTool, tool

from crewai_py import CrewError
from crewai_py.compat import recipes
from crewai_py.journal import SQLiteJournal
from tests.compat.helpers import agent, crew, script, task

LATEST = CheckpointConfig(restore_from=".checkpoints")


class Clerk(BaseLLM):
    """It writes a letter; and then sends it, and says so unless it is down."""

    def call(self, messages, **_):
        text = str(messages)
        with Path("asked").open("a") as asked:
            asked.write("x")
        if "Send it" not in text:
            return "Final Answer: A letter."
        if "Posted" not in text:
            return "Action: send\nAction Input: {}"
        if Path("down").exists():
            raise OSError("Down.")
        return f"Final Answer: Sent to {'Bob' if 'Bob' in text else 'Ann'}."


@tool
def send() -> str:
    """Send the letter."""
    with Path("sent").open("a") as sent:
        sent.write("x")
    return "Posted."


class Stamp(BaseTool):
    name: str = "stamp"
    description: str = "Stamp a letter."
    pence: int = 1
    token: str = ""

    def _run(self, letter: str):
        return self.pence


def is_short(output):
    return True, output


def letters(**keywords):
    clerk = agent(Clerk("clerk"), tools=[send, Stamp(pence=2)], max_retry_limit=0)
    write = task(clerk, "Write to {name}.", guardrail=is_short)
    return crew(write, task(clerk, "Send it to {name}.", context=[write]), **keywords)


@CrewBase
class Post:
    @crew_method
    def crew(self):
        return letters(checkpoint=True, task_callback=lambda _: None)


def interrupted(made):
    Path("down").touch()
    with pytest.raises((CrewError, OSError)):
        made.kickoff({"name": "Ann"})
    Path("down").unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "location"),
    [
        (lambda: letters(checkpoint=True), ".checkpoints"),
        (
            lambda: letters(
                checkpoint=CheckpointConfig(location="a.db", provider=SqliteProvider())
            ),
            "a.db",
        ),
        (lambda: Post().crew(), ".checkpoints"),
    ],
)
def test_a_crew_is_built_again_and_repeats_nothing(make, location):
    interrupted(make())
    again = Crew.from_checkpoint(CheckpointConfig(restore_from=location))
    assert again.agents[0].tools[1].pence == 2 and again.tasks[1].context == [again.tasks[0]]
    assert again.kickoff().raw == "Sent to Ann."
    assert (Path("sent").read_text(), Path("asked").read_text()) == ("x", "xxxx")
    assert again.kickoff({"name": "Bob"}).raw == "Sent to Bob."
    assert Path("asked").read_text() == "x" * 7  # A later kickoff starts afresh.


def test_a_stored_recipe_is_built():
    with contextlib.closing(sqlite3.connect("kept.db")) as db:
        db.executescript(Path(__file__).with_name("samples").joinpath("recipe-1.sql").read_text())
    assert Crew.from_checkpoint(CheckpointConfig(restore_from="kept.db")).kickoff().raw == (
        "Sent to Ann."
    )


def test_the_class_forks_a_checkpoint_and_an_instance_a_run():
    interrupted(letters(checkpoint=True))
    assert Crew.fork(LATEST, branch="bob").kickoff({"name": "Bob"}).raw == "Sent to Bob."
    assert len([*Path(".checkpoints/bob").iterdir()]) == 1
    with SQLiteJournal("runs.db") as journal:
        made = letters(journal=journal)
        made.kickoff({"name": "Ann"}, run_id="1")
        assert made.fork("1", at=made.tasks[1], inputs={"name": "Bob"}).raw == "Sent to Bob."


def test_an_agent_is_built_again():
    agent(Clerk("clerk"), checkpoint=True).kickoff("Write.")
    assert Agent.from_checkpoint(LATEST).kickoff("Write.").raw == "A letter."
    assert Path("asked").read_text() == "x"
    with pytest.raises(ValueError, match=r"Call Agent\.from_checkpoint"):
        Crew.from_checkpoint(LATEST)


def test_a_crew_with_no_recipe_says_why_and_is_restored_by_its_own_kickoff():
    interrupted(letters(checkpoint=True, task_callback=lambda _: None))
    with pytest.raises(ValueError, match=r"task_callback is .*lambda.* pass from_checkpoint="):
        Crew.from_checkpoint(LATEST)
    assert letters().kickoff(from_checkpoint=LATEST).raw == "Sent to Ann."


@pytest.mark.parametrize(
    ("keywords", "is_built"),
    [
        ({"llm": LLM("openai/gpt-4o", api_key="SECRET", temperature=0.5)}, True),
        ({"llm": LLM("openai/a", api_key="SECRET", base_url="http://127.0.0.1:9")}, False),
        ({"llm": LLM("openai/a", base_url="http://me:SECRET@127.0.0.1:9")}, False),
        ({"llm": LLM("openai/a", extra_headers={"X": "SECRET"})}, False),
        ({"llm": LLM("openai/a", token="SECRET")}, False),
        ({"llm": None, "tools": [Stamp(token="SECRET")]}, False),
        ({"llm": None, "embedder": {"config": {"api_key": "SECRET"}}}, False),
        ({"llm": None, "mcps": ["https://127.0.0.1:9/?key=SECRET"]}, False),
        ({"llm": script()}, False),
    ],
)
def test_no_key_is_kept(keywords, is_built):
    recipe = recipes.recipe_of(crew(task(agent(**keywords))))
    assert "SECRET" not in str(recipe) and ("lacks" not in recipe) == is_built
    if is_built:
        llm = recipes.built_from(recipe).agents[0].llm
        assert (llm.model, llm.temperature, llm.api_key) == ("gpt-4o", 0.5, None)


def test_a_handler_writes_a_checkpoint_where_it_likes(caplog):
    @crewai_event_bus.on(ToolUsageFinishedEvent)
    async def keep(source, event, state):
        await state.acheckpoint("mine")

    letters().kickoff({"name": "Ann"})
    assert "checkpoint=True" in caplog.text
    interrupted(letters(checkpoint=True))
    shutil.rmtree(".checkpoints/main")
    assert Crew.from_checkpoint(CheckpointConfig(restore_from="mine")).kickoff().raw
    assert Path("sent").read_text() == "xx"


def test_the_provider_prunes_one_branch():
    provider = JsonProvider()
    paths = [provider.checkpoint(text, "kept", branch=text) for text in ("a", "a", "a/b")]
    assert provider.prune("kept", 1, branch="a") == 1 and not Path(paths[0]).exists()
    assert [provider.from_checkpoint(each) for each in paths[1:]] == ["a", "a/b"]
