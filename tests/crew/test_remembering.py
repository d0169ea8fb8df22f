"""Memory and knowledge inside a run."""

import asyncio
import socket

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Conversation,
    Crew,
    CrewError,
    GuardrailError,
    ModelError,
    RunDiverged,
    Task,
    grounded,
    tool,
)
from crewai_py.knowledge import Knowledge
from crewai_py.memory import InMemoryStore, Memory, SQLiteStore
from crewai_py.testing import MockLLM, ToolCall, record, replay
from tests.durable.helpers import acting, pipeline, refund_call, refund_tool
from tests.support.crews import both_modes, crew_of, last_told
from tests.support.journals import pending_of
from tests.support.model_server import model_server

HANDBOOK = {"Leave": "Staff get 28 days of holiday.", "Parking": "Bikes go in the yard."}


def contents(memory, **where):
    return [entry.content for entry in reversed(memory.entries(**where))]


def remember(text):
    return ToolCall("remember", {"text": text})


def test_a_later_run_is_told_what_bears_on_its_task():
    llm = MockLLM(["Oak suits Ann.", "Bob likes pine.", "Oak."])
    crew = pipeline(llm, "{question}", memory=True)
    for question in ("Pick wood for Ann.", "And Bob?", "What did Ann get?"):
        crew.kickoff({"question": question})
    assert "remember" not in llm.requests[0].text
    assert "- Task: Pick wood for Ann.\nAnswer: Oak suits Ann." in last_told(llm)
    assert "pine" not in last_told(llm)


def test_an_answer_in_the_context_is_not_recalled_as_well_but_one_outside_it_is():
    llm = MockLLM(["Lamps cost 12.", "Fine.", "Fine."])
    crew = pipeline(llm, "Price lamps.", "Advertise lamps.", "Order lamps.", memory=True)
    crew.tasks[2].context = []
    crew.kickoff()
    assert [request.text.count("Lamps cost 12.") for request in llm.requests] == [0, 1, 1]


def test_a_lone_agent_remembers_what_its_user_said_in_another_conversation(tmp_path):
    llm = MockLLM(["Noted.", "Peanuts."])
    for said in ("I am allergic to peanuts.", "What am I allergic to?"):
        agent = Agent("Chef", llm=llm, memory=Memory(SQLiteStore(tmp_path / "memory.db")))
        Conversation(agent, owner="ann").send(said)
    assert "I am allergic to peanuts." in last_told(llm)


def test_fault_33_memory_knowledge_and_a_manager_reach_only_the_configured_model(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-key-that-must-stay-unused")
    reached, connect = set(), socket.socket.connect

    def only_loopback(self, address):
        reached.add(address[:2])
        assert address[0] == "127.0.0.1"
        return connect(self, address)

    with model_server(["28 days.", '{"approved": true}'] * 2) as server:
        monkeypatch.setattr(socket.socket, "connect", only_loopback)
        llm = server.llm("ollama")
        options = {"process": "hierarchical", "manager_llm": llm, "memory": True}
        crew = pipeline(llm, "How much holiday?", knowledge=Knowledge(texts=HANDBOOK), **options)
        assert [crew.kickoff().raw for _ in range(2)] == ["28 days."] * 2
    assert "Answer: 28 days." in server.bodies[2]["messages"][-1]["content"]
    assert len(reached) == 1


@pytest.mark.parametrize(
    ("scope", "who"),
    [
        (None, lambda name: {"owner": name}),
        ("users/{user}", lambda name: {"inputs": {"user": name}}),
        (lambda run: run.deps, lambda name: {"deps": name}),
    ],
)
def test_fault_34_no_run_recalls_another_users_memories(scope, who):
    script = [remember("The PIN is 4711."), "PIN saved."]
    script += [ToolCall("recall_memory", {"query": "PIN"}), "No PIN."] * 2
    llm = MockLLM(script, native_tools=True)
    crew = pipeline(llm, "Handle the PIN.", memory=Memory(scope=scope, tools=True))
    told = []
    for name in ("ann", "bob", "ann"):
        crew.kickoff(**who(name))
        told.append(llm.requests[-1].text.count("4711"))
    assert told[1:] == [0, 2]
    assert [list(t.parameters["properties"]) for t in llm.requests[0].tools] == [
        ["text"],
        ["query"],
    ]


@pytest.mark.parametrize("inputs", [{}, {"user": ""}, {"user": None}, {"user": "  "}])
def test_a_missing_scope_fails_before_any_model_call(inputs):
    with pytest.raises(ConfigError, match="user"):
        pipeline(MockLLM(), "Go.", memory=Memory(scope="{user}"), planning=True).kickoff(inputs)


@pytest.mark.parametrize("workers", [1, 3])
def test_parallel_tasks_see_none_of_each_others_saves_and_commit_in_declared_order(workers):
    async def reply(request):
        await asyncio.sleep(0.02 * (request.task == "t1"))
        first = request.messages[-1].role == "user"
        return remember(f"Lamps note {request.task}") if first else f"Lamps {request.task}"

    llm, memory = MockLLM(reply, native_tools=True), Memory(tools=True)
    side_by_side = {"task": {"async_execution": True}, "max_workers": workers}
    pipeline(llm, "Lamps.", "Lamps.", memory=memory, **side_by_side).kickoff()
    assert not any("What you remember" in request.text for request in llm.requests)
    assert contents(memory) == [
        "Lamps note t1",
        "Task: Lamps.\nAnswer: Lamps t1",
        "Lamps note t2",
        "Task: Lamps.\nAnswer: Lamps t2",
    ]


def test_nothing_of_a_rejected_task_is_saved():
    memory = Memory(tools=True)
    refusing = {"guardrail": lambda output: False, "guardrail_max_retries": 0}
    with pytest.raises(GuardrailError):
        crew_of([remember("A secret."), "Bad."], task=refusing, memory=memory).kickoff()
    assert contents(memory) == []


@both_modes
def test_a_memory_is_no_evidence(native):
    memory = Memory(tools=True, save_outputs=False)
    memory.remember("Lamps cost 12.")
    llm = MockLLM([ToolCall("recall_memory", {"query": "lamps"}), "They cost 12."], native)
    with pytest.raises(GuardrailError, match="12"):
        crew_of(llm, task={"guardrail": grounded(max_retries=0)}, memory=memory).kickoff()
    assert "Lamps cost 12." in last_told(llm)


def test_an_agents_memory_replaces_the_crews_and_serves_it_as_a_coworker():
    shared, own = Memory(), Memory(tools=True)
    own.remember("Lamps are in aisle 9.")
    ask = ToolCall("delegate_to_coworker", {"coworker": "Porter", "request": "Find lamps."})
    script = {"Lead": [ask, "Nine."], "Porter": [remember("Lead wants lamps."), "9."], "Temp": "Ok"}
    llm = MockLLM(script, native_tools=True)
    lead = Agent("Lead", allow_delegation=True)
    agents = [lead, Agent("Porter", memory=own), Agent("Temp", memory=False)]
    tasks = [Task("Lamps?", agent=lead), Task("Lamps!", agent=agents[2], context=[])]
    Crew(agents, tasks, llm=llm, memory=shared).kickoff()
    assert {r.agent for r in llm.requests if "What you remember" in r.text} == {"Porter"}
    assert contents(shared) == ["Task: Lamps?\nAnswer: Nine."]
    assert contents(own) == ["Lamps are in aisle 9.", "Lead wants lamps."]


def test_the_notes_of_a_crew_inside_a_tool_go_to_its_own_memory_alone():
    inner = crew_of([remember("Inner note."), "Done."], memory=Memory(tools=True))

    @tool
    def hand_over() -> str:
        """Ask the other crew."""
        return inner.kickoff().raw

    outer = crew_of([ToolCall("hand_over", {}), "Over."], [hand_over], memory=True)
    outer.kickoff()
    assert "Inner note." in contents(inner.memory)
    assert contents(outer.memory) == ["Task: Do the job.\nAnswer: Over."]


class Flaky(InMemoryStore):
    """Its first save fails, before or after the entries are stored."""

    def __init__(self, stores_first):
        super().__init__()
        self.stores_first, self.saves = stores_first, 0

    def save(self, *arguments, **options):
        self.saves += 1
        if self.saves > 1 or self.stores_first:
            super().save(*arguments, **options)
        if self.saves == 1:
            raise OSError("The disk is full.")


@pytest.mark.parametrize("stores_first", [False, True])
def test_a_resumed_run_saves_everything_once(stores_first, journal):
    memory = Memory(Flaky(stores_first), tools=True)
    crew = crew_of([remember("A note."), "Done."], memory=memory, journal=journal)
    with pytest.raises(CrewError, match="disk is full") as failure:
        crew.kickoff(run_id="r")
    assert failure.value.partial.raw == "Done."
    crew.kickoff(run_id="r")
    assert contents(memory) == ["A note.", "Task: Do the job.\nAnswer: Done."]
    memory.reset()
    assert (crew.kickoff(run_id="r").raw, contents(memory)) == ("Done.", [])


def test_a_resumed_task_is_told_what_it_was_told_before(journal):
    refund, _ = refund_tool(requires_approval=True)
    llm, memory = acting(refund_call(5)), Memory(scope=lambda run: run.deps)
    memory.remember("The old job.", scope="ann")
    crew = crew_of(llm, [refund], memory=memory, journal=journal)
    journal.decide("r", *pending_of(crew.kickoff, run_id="r", deps="ann"))
    memory.remember("A newer job.", scope="ann")
    with pytest.raises(RunDiverged, match="memory scope"):
        crew.kickoff(run_id="r", deps="bob")
    crew.kickoff(run_id="r", deps="ann")
    assert llm.requests[-1].messages[1] == llm.requests[0].messages[1]
    assert "The old job." in llm.requests[-1].text


def test_a_fork_saves_only_its_own_work(journal):
    crew = pipeline(MockLLM(["A", "B", "C"]), "One.", "Two.", memory=True, journal=journal)
    crew.fork(crew.kickoff().run_id, at="t2")
    assert [text[-1] for text in contents(crew.memory)] == ["A", "B", "C"]


def test_a_replay_touches_neither_memory_nor_documents(tmp_path):
    (path := tmp_path / "leave.md").write_text("The job gives 28 days.")
    options = {"task": {"guardrail": grounded()}, "knowledge": path}
    record(crew_of(["28 days."], memory=True, **options), tmp_path / "run.jsonl")
    path.unlink()
    crew = crew_of([], memory=True, **options)
    result = replay(crew, tmp_path / "run.jsonl")
    assert (result.raw, len(result.facts), contents(crew.memory)) == ("28 days.", 1, [])


def test_passages_reach_the_prompt_as_facts_that_ground_the_answer():
    llm = MockLLM(["30 days.", "28 days.", "Fine."])
    handbook = Knowledge(texts=HANDBOOK, max_chars=60)
    crew = pipeline(llm, "How much holiday?", "Say thanks.", knowledge=handbook)
    crew.tasks[0].guardrail = grounded()
    result = crew.kickoff()
    assert "[Leave, line 1]\nStaff get 28 days of holiday." in llm.requests[0].text
    assert "Bikes" not in llm.requests[0].text
    assert "Staff get" not in last_told(llm)
    assert result.tasks_output[0].raw == "28 days."
    assert [(f.source_org, f.task) for f in result.facts] == [("Leave, line 1", "t1")]


def test_in_tool_mode_each_knowledge_is_a_tool_even_where_a_task_has_its_own_tools():
    leave, parking = (Knowledge(texts=dict([item]), mode="tool") for item in HANDBOOK.items())
    llm = acting(ToolCall("search_knowledge_2", {"query": "bikes"}))
    crew = crew_of(llm, agent={"knowledge": leave}, task={"tools": []}, knowledge=parking)
    result = crew.kickoff()
    assert [t.name for t in llm.requests[0].tools] == ["search_knowledge", "search_knowledge_2"]
    assert "Passages" not in llm.requests[0].text
    assert [fact.claim for fact in result.facts] == ["Bikes go in the yard."]


def test_a_file_that_was_left_out_is_one_warning_that_survives_a_resume(tmp_path, journal):
    (folder := tmp_path / "docs").mkdir()
    (folder / "plan.pdf").write_bytes(b"%PDF")
    (folder / "plan.md").write_text("The plan.")
    llm = MockLLM(["A", ModelError("Down."), "B"])
    crew = pipeline(llm, "One.", "Two.", knowledge=folder, journal=journal)
    with pytest.raises(ModelError):
        crew.kickoff(run_id="r")
    for _ in range(2):
        [warning] = crew.kickoff(run_id="r").warnings
        assert "plan.pdf" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "memory.db"}, "True, False or a Memory"),
        ({"memory": InMemoryStore()}, r"Memory\(store="),
        ({"knowledge": [7]}, "a Knowledge, a path or a URL"),
        ({"knowledge": "no/such/folder"}, "no/such/folder"),
        ({"memory": Memory(tools=True), "tools": [remember]}, "two tools named 'remember'"),
    ],
)
def test_mistakes_are_named_before_any_model_call(options, message):
    with pytest.raises(ConfigError, match=message):
        Agent("Clerk", llm=MockLLM(), **options).kickoff("Hello.")


def test_resetting_empties_one_users_scope_or_the_indexes():
    store = InMemoryStore()
    own, shared = (Knowledge(texts=text, store=store) for text in ("Job one.", "Job two."))
    crew = crew_of(["A", "B"], agent={"knowledge": own}, knowledge=shared, memory=True)
    for owner in ("ann", "bob"):
        crew.kickoff(owner=owner)
    crew.reset_memories("agent_knowledge")
    assert [len(each.ingest().read) for each in (own, shared)] == [1, 0]
    crew.reset_memories(owner="ann")
    assert [len(contents(crew.memory, owner=owner)) for owner in ("ann", "bob")] == [0, 1]
    assert not list(store.scopes())


def test_a_knowledge_can_stand_among_the_tools():
    llm = acting(ToolCall("search_knowledge", {"query": "bikes"}))
    assert "in the yard" in crew_of(llm, [Knowledge(texts=HANDBOOK)]).kickoff().raw


def test_a_memory_that_ended_with_its_process_gets_the_runs_saves_again(journal):
    llm = MockLLM(["Lamps cost 12.", ModelError("Down."), "Fine."])

    def crew():
        return pipeline(llm, "Price lamps.", "Order lamps.", task={"context": []}, memory=True)

    with pytest.raises(ModelError):
        crew().kickoff(run_id="r", journal=journal)
    crew().kickoff(run_id="r", journal=journal)
    assert "Lamps cost 12." in last_told(llm)


def given_from(knowledge, question="Can I get my money back?"):
    result = Agent("Clerk", llm=MockLLM(["Yes."]), knowledge=knowledge).kickoff(question)
    return [fact.claim for fact in result.facts], result.warnings


def test_knowledge_that_fits_is_given_whole_with_the_best_passage_first():
    rules = [f"Rule {number}." for number in range(1, 10)]
    assert given_from(Knowledge(texts=rules))[0] == rules
    assert given_from(Knowledge(texts=rules, limit=2), "What is 7?")[0] == ["Rule 7.", "Rule 1."]


def test_knowledge_that_neither_fits_nor_matches_gives_a_warning_and_is_not_read_whole():
    sizes = []

    class Counting(InMemoryStore):
        def entries(self, scope, **filters):
            sizes.append(len(found := super().entries(scope, **filters)))
            return found

    given, [warning] = given_from(Knowledge(texts="Lorem ipsum. " * 9000, store=Counting()))
    assert given == [] and "No passage" in warning and max(sizes) < 10
