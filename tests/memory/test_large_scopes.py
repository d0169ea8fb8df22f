"""Recall where more entries hold a word than a search reads. The limits are scaled down."""

import random
import sqlite3

import pytest

from crewai_py.memory import InMemoryStore, Memory, MemoryEntry, SQLiteStore, ranking
from crewai_py.memory.ranking import terms
from tests.support.counting import lines_run

TASKS = ["Read ticket {} and choose a team", "Check the reply to {} against our policy"]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(ranking, "_POSTINGS", 100)
    monkeypatch.setattr(ranking, "_LEAST_DEPTH", 10)
    monkeypatch.setattr("crewai_py.memory.sqlite._BLOCK", 50)
    monkeypatch.setattr("crewai_py.memory.sqlite._WORTH_KEEPING", 5)


def runs(first, last):
    return [MemoryEntry(task.format(f"T{n}")) for n in range(first, last) for task in TASKS]


def ranked(store, query, limit=8):
    return {hit.id: hit.score for hit in store.search("s", terms(query), limit)}


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda path: InMemoryStore(), SQLiteStore])
def test_a_search_costs_no_more_as_runs_pile_up(make, tmp_path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counted(*args, **keywords):
        db = connect(*args, **keywords)
        db.set_progress_handler(lambda: steps.append(1), 10)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)
    store, costs = make(tmp_path / "m"), []
    for first, last in [(0, 50), (50, 500)]:
        store.save("s", runs(first, last))
        ranked(store, TASKS[0].format("policy"))
        store.save("s", [MemoryEntry("One more ticket")])
        steps.clear()
        costs.append((lines_run("memory", ranked, store, TASKS[0].format("policy")), len(steps)))
    assert all(large <= 2 * small for small, large in zip(*costs, strict=True))


def test_an_old_entry_is_found_by_a_rare_word_or_a_rare_pair_of_common_ones(store):
    memory = Memory(store, scope="s")
    memory.save([MemoryEntry("Refund in Oslo", id="pair"), *runs(0, 60)])
    memory.save(MemoryEntry(f"Refund {n}" if n % 3 else f"Oslo {n}") for n in range(120))
    for task in TASKS:
        assert memory.recall(task.format("T1"))[0].content == task.format("T1")
    assert memory.recall("Oslo refund")[0].id == "pair"
    assert len(memory.recall("refund", limit=1000)) == 81


@pytest.mark.slow
def test_the_stores_agree_through_saves_updates_and_deletions(store):
    chance, words = random.Random(4), [f"w{n}" for n in range(12)]

    def text():
        return " ".join(chance.choices(words, range(1, 13), k=chance.randint(1, 9)))

    for turn in range(6):
        entries = [MemoryEntry(text(), id=f"{turn}-{n}") for n in range(60)]
        store.save("s", entries)
        if turn % 2:
            store.update("s", store.entries("s")[-20:])
        if turn == 2:
            store.delete("s", ids=[f"0-{n}" for n in range(1, 30)])
        if turn == 4:
            store.delete("s")
            store.save("s", [MemoryEntry(text()) for _ in range(120)])
        (fresh := InMemoryStore()).save("s", store.entries("s")[::-1])
        for query in (" ".join(chance.sample(words, size)) for size in (1, 2, 5, 12)):
            got, wanted = ranked(store, query), ranked(fresh, query)
            assert list(got) == list(wanted)
            assert got == pytest.approx(wanted)
