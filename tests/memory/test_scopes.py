import itertools
import uuid

import pytest

from crewai_py import Agent, ConfigError, Conversation, Crew, Task
from crewai_py.journal import SQLiteJournal
from crewai_py.memory import Memory, MemoryEntry
from crewai_py.testing import MockLLM
from tests.memory.helpers import all_bytes, contents, topics


@pytest.mark.slow
@pytest.mark.parametrize("embedder", [None, topics])
def test_fault_34_recall_in_one_scope_never_returns_anothers_entries(store, embedder):
    memory = Memory(store, embedder=embedder, scope="{user}")
    users = [
        "ann",
        "Ann",
        "ann ",
        "a b",
        "a:b",
        "a%3Ab",
        "%",
        "*",
        "../ann",
        "' OR 1=1 --",
        "{user}",
    ]
    scopes = {user: memory.scope_for({"user": user}) for user in users}
    for user, scope in scopes.items():
        memory.save(MemoryEntry(f"The dog of {user}.", id="same"), scope=scope)
    for user, scope in scopes.items():
        for query in ("", "dog", 'dog OR scope:* "ann"'):
            assert contents(memory.recall(query, scope=scope)) == [f"The dog of {user}."]
        assert memory.forget("same", scope=scope) == 1


def test_with_no_scope_given_owners_are_apart():
    memory = Memory()
    memory.remember("Ann's dog", owner="ann")
    assert memory.recall("dog") == memory.recall("dog", owner="bob") == []
    assert contents(memory.recall("dog", owner="ann")) == ["Ann's dog"]
    names = [None, "a", "b", "a/owner:b", "a%2Fowner%3Ab", "/", ":"]
    scopes = [memory.scope_for(owner=owner) for owner in names]
    assert len(set(scopes)) == len(scopes)
    assert not {Memory(scope="{id}").scope_for({"id": scope}) for scope in scopes} & set(scopes)


@pytest.mark.parametrize(
    "template", ["{a}/{b}", "{a}-{b}", "x{a} x{b}-", "{a}%·{b}", "{a}:{b}:{a}"]
)
def test_different_inputs_never_fill_to_one_scope(template):
    pieces = ["x", "/", "-", " x", ":", "%", "·", "%2F"]
    values = {*pieces, *map("".join, itertools.combinations(pieces, 2))}
    memory = Memory(scope=template)
    assert len({memory.scope_for({"a": a, "b": b}) for a in values for b in values}) == 36**2


def test_ordinary_values_stay_as_they_are():
    memory, id = Memory(scope="{user}"), uuid.uuid4()
    for value in ("ann@example.com", "auth0|7", 0, id):
        assert memory.scope_for({"user": value}) == str(value)
    assert Memory(scope="team {{x}}").scope_for(owner="ann") == "team {x}"


@pytest.mark.parametrize("value", [None, "", "  ", True, 1.5, [], {"a": 1}, object(), "a\0"])
def test_an_empty_or_unclear_value_is_an_error(value):
    for memory in (Memory(scope="user {id}"), Memory(scope=lambda run: run.inputs["id"])):
        with pytest.raises(ConfigError, match="scope"):
            memory.scope_for({"id": value})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Memory(scope=""), "some text"),
        (lambda: Memory(scope="{a}{b}"), "punctuation"),
        (lambda: Memory(scope="{a}x{b}"), "punctuation"),
        (lambda: Memory(scope="{user_id}").scope_for({"userid": 1}), "Did you mean 'userid'"),
        (lambda: Memory(scope="{user_id}").recall("dog"), "user_id"),
        (lambda: Memory(scope="{owner}").scope_for({"owner": "ann"}), "needs an owner"),
        (lambda: Memory(scope=lambda run: run.deps.user).recall(), "pass scope="),
        (lambda: Memory().recall(owner=""), "some text"),
        (lambda: Memory().reset(scope=""), "some text"),
    ],
)
def test_a_missing_scope_is_an_error(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


def test_the_owner_comes_from_the_run_and_a_function_sees_its_context():
    assert Memory(scope="{owner}").scope_for({"owner": "bob"}, owner="ann") == "ann"
    assert Memory(scope=lambda run: run.owner).scope_for(owner="ann") == "ann"
    memory, seen = Memory(scope=lambda run: run.deps), []
    crew = Crew(
        [Agent("Clerk", llm=MockLLM(["Done."]))],
        [Task("Go.", callback=lambda _, context: seen.append(memory.scope_for(context=context)))],
    )
    crew.kickoff(deps="tenant 7")
    assert seen == ["tenant 7"]


def test_erasing_an_owner_leaves_no_trace_in_any_file(kind, tmp_path):
    memory = Memory(kind(tmp_path / "memory"), embedder=topics)
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        agent = Agent("Clerk", llm=MockLLM(lambda request: "Noted."))
        for owner, secret in [("zqxann", "zqxbrk"), ("bob", "kvwbrk")]:
            crew = Crew([agent], [Task("File {note}.")], journal=journal)
            crew.kickoff({"note": secret}, owner=owner)
            Conversation(agent, id="chat", owner=owner, journal=journal).send(secret)
            memory.forget(memory.remember(f"{secret} forgotten", owner=owner), owner=owner)
            memory.remember(f"{secret} own", owner=owner)
            memory.remember(f"{secret} by scope", scope=memory.scope_for(owner=owner))
            memory.remember(f"{secret} shared", scope="team", owner=owner)
        memory.recall("zqxbrk", owner="zqxann")
        assert memory.erase(owner="zqxann", journal=journal) == 3
        assert journal.runs(owner="zqxann") == []
        assert len(journal.runs(owner="bob")) == 3
        assert contents(memory.entries(scope="team")) == ["kvwbrk shared"]
        assert contents(memory.entries(owner="bob")) == ["kvwbrk by scope", "kvwbrk own"]
        assert b"kvwbrk" in all_bytes(tmp_path)
        assert b"zqx" not in all_bytes(tmp_path)


@pytest.mark.slow
def test_erasing_a_scope_reaches_text_that_has_moved_between_pages(kind, tmp_path):
    memory = Memory(kind(tmp_path / "memory"), scope="{user}")
    for turn in range(120):
        for user in ("zqx", "bob"):
            words = [f"{user}{(turn * 7919 + n * 104729) % 9973} " * (n + 1) for n in range(9)]
            memory.save([MemoryEntry(each, source=each[:5]) for each in words], scope=user)
            memory.forget(source=f"{user}{turn % 90 + 10}", scope=user)
    kept = memory.entries(scope="bob")
    assert memory.erase(scope=memory.scope_for({"user": "zqx"})) == len(kept) > 100
    assert memory.entries(scope="bob") == kept
    assert b"zqx" not in all_bytes(tmp_path)
