"""CrewAI's `Memory`: by itself, through its views, and in a crew."""

import asyncio
import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
from crewai import Memory
from crewai.events import crewai_event_bus
from crewai.flow import Flow
from crewai.hooks import before_llm_call
from crewai.tools import tool

from crewai_py import memory as core
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, script, task, told

SAMPLES = Path(__file__).parent / "samples"


def texts(matches):
    return [match.record.content for match in matches]


def prompt_of(question="Where do bikes go?", answer="In the shed.", on_agent=None, **on_crew):
    llm = script(answer)
    crew(task(agent(llm, **on_agent or {}), question), **on_crew).kickoff()
    return llm.requests[0].text


@pytest.fixture
def memory():
    memory = Memory()
    memory.remember("Alpha runs on Postgres.", "/project/alpha", ["database"], {"by": "Ann"})
    memory.remember("Alphabet runs on MySQL.", "project/alphabet/", ["database", "old"])
    memory.remember("Staff get 28 days.", "/company")
    return memory


def test_records_outlast_the_object_and_matches_come_first(memory):
    first, *others = Memory().recall("Who uses Postgres?")
    assert (first.record.scope, first.record.metadata) == ("/project/alpha", {"by": "Ann"})
    assert (
        first.format()
        == "- (score=0.90) Alpha runs on Postgres.\n  categories: database\n  by: Ann"
    )
    assert [match.match_reasons for match in others] == [["recency"]] * 2
    assert texts(asyncio.run(memory.arecall("days", limit=1))) == ["Staff get 28 days."]
    assert Memory(storage="elsewhere").recall("Postgres") == []


def test_a_scope_is_a_branch_and_not_a_prefix_of_letters(memory):
    assert texts(memory.recall("runs", scope="/project/alpha")) == ["Alpha runs on Postgres."]
    assert texts(memory.recall("runs", categories=["old"])) == ["Alphabet runs on MySQL."]
    assert memory.forget(scope="/project/alpha") == 1
    assert len(memory.list_records()) == 2


def test_the_tree_and_its_figures(memory):
    assert memory.tree().splitlines() == [
        "/ (3 records)",
        "  /company (1 records)",
        "  /project (2 records)",
        "    /project/alpha (1 records)",
        "    /project/alphabet (1 records)",
    ]
    assert memory.tree("/project", max_depth=0) == "/project (2 records)"
    info = memory.info("/project")
    assert (info.record_count, info.categories) == (2, ["database", "old"])
    assert memory.list_scopes() == ["/company", "/project"]
    assert memory.list_categories() == {"database": 2, "old": 1}
    assert [each.scope for each in memory.list_records(limit=1, offset=2)] == ["/project/alpha"]


def test_forget_takes_only_what_passes_every_filter(memory):
    now = datetime.datetime.now(datetime.UTC)
    assert memory.forget(record_ids=[]) == memory.forget(categories=[]) == 0
    assert memory.forget(older_than=now - datetime.timedelta(minutes=5)) == 0
    assert memory.forget(categories=["old"], metadata_filter={"by": "Ann"}) == 0
    assert memory.forget(older_than=now.replace(tzinfo=None), metadata_filter={"by": "Ann"}) == 1
    memory.scope("/project").reset()
    assert [each.scope for each in memory.list_records()] == ["/company"]


def test_views(memory):
    view = memory.scope("/project").subscope("beta")
    assert view.remember("Beta is late.", scope="plan").scope == "/project/beta/plan"
    assert texts(view.recall("runs")) == ["Beta is late."]
    both = memory.slice(["/company/", "/project/beta"])
    assert both.remember("Not kept.", scope="/company") is None
    assert sorted(texts(both.recall("x"))) == ["Beta is late.", "Staff get 28 days."]
    writable = memory.slice(["/company", "/project"], read_only=False)
    assert writable.remember("Kept.", scope="/project/x").scope == "/project/x"
    assert Memory(root_scope="/company").remember("Pay is monthly.", "pay").scope == "/company/pay"


def test_a_private_record_is_for_its_source_alone():
    memory = Memory()
    memory.remember("The key is 4921.", source="ann", private=True)
    assert memory.recall("key") == memory.recall("key", source="bob") == []
    assert memory.recall("key", source="ann") and memory.recall("key", include_private=True)
    assert "4921" not in prompt_of("What is the key?", memory=memory)
    crew(task(agent(script())), memory=memory).reset_memories("memory")
    assert memory.list_records() == []


def test_importance_ranks_equal_matches_and_a_repeat_is_kept_once():
    memory = Memory(importance_weight=0.6)
    memory.remember("Rule one.", importance=0.9)
    memory.remember_many(["Rule two.", "Rule  two.", "Rule two.", " "])
    assert texts(memory.recall("rule")) == ["Rule one.", "Rule two."]
    memory.remember("Rule two.", metadata={"edition": 2})
    assert len(memory.list_records()) == 3
    with pytest.raises(ValueError, match="from 0 to 1"):
        memory.remember("Rule three.", importance=5)


def test_update_keeps_the_id_and_the_rest(memory):
    [old] = memory.list_records("/project/alpha")
    memory.update(old.id, content="Alpha runs on SQLite.", importance=1)
    [new] = memory.list_records("/project/alpha")
    assert new.model_dump() == old.model_dump() | {"content": new.content, "importance": 1}
    assert texts(memory.recall("SQLite", limit=1)) == ["Alpha runs on SQLite."]
    with pytest.raises(ValueError, match="absent"):
        memory.update("absent", content="x")


def test_a_model_fills_in_what_is_not_given():
    filed = json.dumps({"scope": "team/db", "categories": ["sql"], "importance": 0.8})
    llm = MockLLM([filed, filed, '```json\n{"memories": ["One.", "Two."]}\n```'])
    memory = Memory(llm=llm, root_scope="/acme")
    record = memory.remember("We chose Postgres.")
    assert (record.scope, record.categories, record.importance) == ("/acme/team/db", ["sql"], 0.8)
    assert memory.remember("And Redis.", scope="/cache").scope == "/acme/cache"
    memory.remember("No call.", scope="/", categories=[], importance=0.1)
    assert memory.extract_memories("One and two.") == ["One.", "Two."]
    assert memory.extract_memories(" ") == [] and len(llm.requests) == 3


def test_nothing_is_lost_when_the_model_fails(caplog):
    memory = Memory(llm=MockLLM(lambda request: "Sorry."))
    assert memory.remember("We chose Postgres.").scope == "/"
    assert memory.extract_memories("One and two.") == ["One and two."]
    assert "no usable answer" in caplog.text


def test_hooks_may_redact_or_block_what_the_memorys_model_is_sent():
    @before_llm_call
    def guard(context):
        last = context.messages[-1]
        last["content"] = last["content"].replace("4111", "****")
        return "PIN" not in last["content"]

    memory = Memory(llm=(llm := MockLLM(lambda request: '{"memories": ["One."]}')))
    assert memory.extract_memories("Card 4111.") == ["One."]
    assert memory.remember("PIN 7.").content == "PIN 7."
    assert [each.messages[-1].content for each in llm.requests] == ["Card ****."]


def test_flows_whose_names_are_not_in_latin_letters_have_memories_of_their_own():
    Flow(name="销售").remember("The discount is 5%.")
    assert texts(Flow(name="销售").recall("discount")) == ["The discount is 5%."]
    assert Flow(name="客服").recall("discount") == []


def test_an_embedder_finds_by_meaning():
    def embed(texts):
        return [[1.0, 0.0] if "ycle" in text or "bike" in text else [0.0, 1.0] for text in texts]

    memory = Memory(embedder=embed)
    memory.remember_many(["Cycles are parked outside.", "Lunch is at noon."])
    [match] = memory.recall("bikes", limit=1)
    assert (match.record.content, match.record.embedding) == ("Cycles are parked outside.", [1, 0])


@pytest.mark.filterwarnings("ignore:.*never sent")
def test_events():
    from crewai.events import MemoryQueryCompletedEvent, MemorySaveCompletedEvent

    seen = []
    for kind in (MemorySaveCompletedEvent, MemoryQueryCompletedEvent):
        crewai_event_bus.on(kind)(lambda source, event: seen.append(event))
    Memory().remember("Tea is at four.")
    Memory().recall("tea")
    assert [event.source_type for event in seen] == ["unified_memory"] * 2
    assert texts(seen[1].results) == [seen[0].value] and seen[1].query_time_ms > 0


def test_a_crew_reads_and_writes_the_memory_that_it_is_given(memory):
    prompt = prompt_of("Plan my holiday.", "Go in May.", {"memory": memory.scope("/company")})
    assert "28 days" in prompt and "Postgres" not in prompt
    assert "Go in May." in memory.list_records("/company")[0].content


def test_a_read_only_view_saves_nothing_and_has_no_tool_to(memory):
    llm = script("Done.")
    team = crew(task(agent(llm)), memory=memory.slice(["/company"]))
    team.kickoff()
    team.reset_memories("memory")
    assert [each.name for each in llm.requests[0].tools] == ["search_memory"]
    assert len(memory.list_records()) == 3


def test_the_agents_tools(memory):
    save = ToolCall("save_to_memory", {"contents": ["Ann likes tea.", "Bob likes figs."]})
    llm = script(save, ToolCall("search_memory", {"queries": ["Postgres"]}), "Done.")
    result = crew(task(agent(llm)), memory=memory).kickoff()
    assert told(result)[1].startswith("- Alpha runs on Postgres.")
    assert {"Ann likes tea.", "Bob likes figs."} < {each.content for each in memory.list_records()}


def test_in_a_run_the_records_are_its_owners():
    memory = Memory()

    @tool
    def note(text: str) -> str:
        """Keep a text, and give the earlier ones."""
        earlier = texts(memory.recall(text))
        memory.remember(text)
        return str(earlier)

    def visit(owner):
        llm = script(ToolCall("note", {"text": f"{owner} came."}), "Done.")
        return told(crew(task(agent(llm, tools=[note]))).kickoff(owner=owner))[0]

    assert [visit("ann"), visit("bob"), visit("ann")] == ["[]", "[]", "['ann came.']"]


def test_memory_true_is_a_branch_for_each_crew_name():
    prompt_of(memory=True, name="Front Desk")
    assert "shed" not in prompt_of(answer="Outside.", memory=True, name="Other")
    crew(task(agent(script())), memory=True, name="Other").reset_memories("memory")
    assert "shed" in prompt_of(memory=True, name="Front Desk")
    assert Memory().list_scopes("/crew") == ["/crew/front-desk"]


def test_a_store_with_entries_that_have_no_path_opens_whole():
    path = Path(os.environ["CREWAI_STORAGE_DIR"], "memory-words.db")
    with core.SQLiteStore(path) as store:
        old = core.Memory(store).remember("Bikes go in the cellar.", metadata={"task": "Task 1"})
        core.Memory(store).remember("Bikes go on the roof.", scope="agent 'Clerk' for None")
    assert "cellar" in prompt_of(memory=True, name="Any")
    assert "roof" in prompt_of(on_agent={"memory": True})
    Memory().update(old.id, scope="/house")
    [record] = Memory().list_records("/house")
    assert (record.id, record.content, record.metadata) == (old.id, old.content, old.metadata)
    assert len(Memory().list_records()) == 2


def test_the_stored_sample_opens():
    shutil.copy(SAMPLES / "memory-records-1.jsonl", "records.jsonl")
    [record] = Memory(storage=core.FileStore("records.jsonl")).list_records()
    assert (record.content, record.scope) == ("Ann likes tea.", "/people/ann")
    assert (record.categories, record.metadata, record.importance) == (["food"], {"n": 1}, 0.7)
    assert (record.source, record.private) == ("ann", True)
