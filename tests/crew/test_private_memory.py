"""With no owner, what one conversation, row or served call saves reaches no other."""

import pytest

from crewai_py import Agent, Conversation, Crew, RunPaused, Task, tool
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp, MCPServerHTTP
from crewai_py.memory import Memory
from crewai_py.testing import MockLLM, ToolCall

TELL, ASK = "My card PIN is 4921.", "What is my card PIN?"


@pytest.fixture
def host():
    memory = Memory()
    memory.remember("A card PIN has four digits.")
    return Agent("Host", llm=MockLLM(lambda request: "Noted."), memory=memory)


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


def in_conversations(host):
    for message in (TELL, ASK):
        Conversation(host).send(message)


def in_streams(host):
    for message in (TELL, ASK):
        list(Conversation(host).send_stream(message))


def in_rows(host):
    for message in (TELL, ASK):
        Crew([host], [Task("{words}")]).kickoff_for_each([{"words": message}])


def in_rows_that_call_an_agent(host):
    task = Task("{words}", callback=lambda output: host.kickoff(output.description))
    crew = Crew([Agent("Clerk", llm=MockLLM(lambda request: "Done."))], [task])
    crew.kickoff_for_each([{"words": TELL}, {"words": ASK}], concurrency=1)


def over_mcp(host):
    with MCPApp([host]).serving() as url:
        for message in (TELL, ASK):
            MCPServerHTTP(url=url).call_tool("host", {"message": message})


def over_a2a(host):
    with A2AApp(host).serving() as url:
        for message in (TELL, ASK):
            RemoteAgent(url).kickoff(message)


WAYS = [in_conversations, in_streams, in_rows, in_rows_that_call_an_agent, over_mcp, over_a2a]


@pytest.mark.parametrize("speak", WAYS)
def test_each_recalls_the_programs_memories_and_not_the_others(host, speak):
    speak(host)
    host.kickoff(ASK)
    _, stranger, program = (request.text for request in host.llm.requests)
    assert "four digits" in stranger
    assert "4921" not in stranger + program


def test_a_stored_conversation_recalls_its_own_until_a_reset(host, journal):
    def recalled(id):
        events = []
        listener = lambda event: events.append(event)  # noqa: E731
        listener.wants_content = True
        Conversation(host, id=id, journal=journal).send(ASK, on_event=listener)
        return str([event.content for event in events if event.type == "recall_completed"])

    Conversation(host, id="ann", journal=journal).send(TELL)
    assert "4921" not in recalled("bob")
    assert "4921" in recalled("ann")
    host.memory.reset()
    assert host.memory.store.scopes() == []


@pytest.mark.parametrize(("scope", "owner"), [(None, "ann"), ("owner:", None), ("shop", None)])
def test_an_owner_or_a_scope_shares(scope, owner):
    host = Agent("Host", llm=MockLLM(lambda request: "Noted."), memory=Memory(scope=scope))
    for message in (TELL, ASK):
        Conversation(host, owner=owner).send(message)
    assert "4921" in host.llm.requests[-1].text


def test_a_row_that_is_resumed_by_itself_stays_private(journal):
    pay = tool(lambda: "Paid.", name="pay", requires_approval=True)
    clerk = Agent("Clerk", llm=MockLLM([ToolCall("pay", {}), "Done."]), tools=[pay])
    crew = Crew([clerk], [Task("{words}")], memory=(memory := Memory()), journal=journal)
    [row] = crew.kickoff_for_each([{"words": TELL}], run_id="batch")
    assert isinstance(row.error, RunPaused)
    journal.decide(row.error.run_id, row.error.pending[0].id, approve=True, by="sam")
    assert crew.kickoff(run_id=row.error.run_id).raw == "Done."
    assert memory.entries() == []
    assert len(memory.store.scopes()) == 1
