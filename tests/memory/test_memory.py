import asyncio
import copy
import threading
import time

import pytest

from crewai_py import ConfigError
from crewai_py.memory import InMemoryStore, Memory, MemoryEntry, SQLiteStore, StoreError
from tests.memory.helpers import contents


def test_remember_recall_forget_and_reset(store):
    memory = Memory(store)
    lamp = memory.remember("Ann likes brass lamps.", metadata={"tags": ("home",)})
    memory.remember("The desk is oak.", source="shop")
    memory.remember("The rug is red.")
    assert memory.recall("Which lamp does she like?") == [lamp]
    assert lamp.metadata == {"tags": ["home"]}
    assert contents(memory.recall(limit=2)) == ["The rug is red.", "The desk is oak."]
    assert memory.recall("unicorns") == memory.recall("?!") == memory.recall("rug", limit=0) == []
    assert [memory.forget([]), memory.forget(lamp), memory.forget(lamp.id)] == [0, 1, 0]
    assert memory.forget(source="shop") == 1
    assert contents(memory.entries()) == ["The rug is red."]
    assert (memory.reset(), memory.entries()) == (1, [])


def test_saving_again_adds_nothing_and_brings_nothing_to_the_front(store):
    memory = Memory(store)
    memory.save([MemoryEntry("one", id="step/1"), MemoryEntry("two", id="step/2")])
    memory.remember("three")
    before = memory.entries()
    memory.save([MemoryEntry("one", id="step/1"), MemoryEntry("two", id="step/2")])
    assert memory.entries() == before
    assert contents(before) == ["three", "two", "one"]


def test_a_source_is_replaced_whole():
    memory = Memory()
    memory.save(MemoryEntry(text, source="plan") for text in ("Monday", "Tuesday"))
    memory.save(MemoryEntry("Friday", source="plan"), replace="plan")
    assert contents(memory.entries(source="plan")) == ["Friday"]


def test_entries_expire(store, monkeypatch):
    memory, now = Memory(store, ttl=100), time.time()
    memory.remember("short lamp", ttl=10)
    memory.save([MemoryEntry("usual lamp"), MemoryEntry("long lamp", expires_at=now + 1000)])
    for later, left in [(5, 3), (50, 2), (500, 1), (5000, 0)]:
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert len(memory.recall("lamp")) == len(memory.entries()) == left


def test_one_big_entry_never_suppresses_the_others():
    memory = Memory(max_chars=600)
    notes = [f"Invoice {number} is paid." for number in range(5)]
    memory.save(map(MemoryEntry, notes))
    big = memory.remember("filler " * 5000 + "The overdue invoice is 77. " + "filler " * 5000)
    for query in ("", "overdue invoice"):
        hits = memory.recall(query)
        assert set(notes) < set(contents(hits))
        assert 590 < sum(map(len, contents(hits))) <= 600
    [cut] = [hit.content for hit in hits if hit.id == big.id]
    assert cut[0] == cut[-1] == "…"
    assert "The overdue invoice is 77." in cut
    assert memory.entries()[0] == big


@pytest.mark.parametrize("budget", [1, 2, 3, 4, 5, 39, 100, 333])
def test_any_budget_holds(budget):
    memory = Memory()
    memory.save(MemoryEntry("lamp " * size) for size in (1, 9, 30, 200))
    assert 0 < sum(map(len, contents(memory.recall("lamp", max_chars=budget)))) <= budget


def test_text_that_no_database_takes_is_mended_and_callers_get_copies(store):
    memory = Memory(store)
    memory.remember("a\0b \ud83d lamp", metadata={"odd": "\udcff"}).metadata["more"] = 1
    memory.entries()[0].metadata.clear()
    [entry] = memory.recall("lamp \ud83d\0")
    assert (entry.content, entry.metadata) == ("a\ufffdb \ufffd lamp", {"odd": "\udcff"})


def test_the_store_is_never_called_on_the_event_loop():
    threads = set()

    class Watched(InMemoryStore):
        def __getattribute__(self, name):
            method = super().__getattribute__(name)
            if name.startswith("_"):
                return method
            return lambda *a, **k: threads.add(threading.get_ident()) or method(*a, **k)

    async def main():
        memory = Memory(Watched(), embedder=lambda texts: [[1]] * len(texts))
        entries = await asyncio.gather(*(memory.remember_async(f"lamp {n}") for n in range(5)))
        assert len(await memory.recall_async("lamp")) == len(memory.recall("lamp")) == 5
        assert await memory.reembed_async() == 0
        assert await memory.forget_async(entries[:2]) + await memory.reset_async() == 5
        assert await memory.erase_async(owner="ann") == 0

    asyncio.run(main())
    assert threads
    assert threading.get_ident() not in threads


def test_a_failure_in_a_users_store_is_a_store_error():
    class Broken(InMemoryStore):
        def search(self, *_):
            raise ConnectionError("gone")

    with pytest.raises(StoreError, match=r"ConnectionError\('gone'\)"):
        Memory(Broken()).recall("lamp")


def test_a_copy_of_a_declaration_shares_its_memory():
    memory = Memory()
    assert copy.deepcopy([memory])[0] is memory


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Memory("memory.db"), "SQLiteStore"),
        (lambda: Memory(SQLiteStore), "SQLiteStore"),
        (lambda: Memory(embeder=len), "Did you mean 'embedder'"),
        (lambda: Memory(embedder={"provider": "openai"}), "provider/model"),
        (lambda: Memory(ttl=0), "above 0"),
        (lambda: Memory(max_chars=0), "1 or more"),
        (lambda: Memory(tools=[len]), "True or False"),
        (lambda: Memory().remember(" "), "some text"),
        (lambda: Memory().remember("x" * 1_000_001), "in parts"),
        (lambda: Memory().remember("x", metadata={"when": object()}), "JSON"),
        (lambda: Memory().remember("x", scop="a"), r"remember\(\) has no keyword 'scop'"),
        (lambda: Memory().remember("x", source="\udcff"), "valid Unicode"),
        (lambda: Memory().save(["text"]), "MemoryEntry"),
        (lambda: Memory().recall(None), "text"),
        (lambda: Memory().forget(), "reset"),
        (lambda: Memory().erase(), "owner="),
        (lambda: Memory().reembed(), "embedder="),
        (lambda: MemoryEntry("x", expires_at="soon"), "seconds"),
        (lambda: MemoryEntry("x", expires_at=1790000000000), "seconds"),
        (lambda: MemoryEntry("x", expires_at=True), "seconds"),
        (lambda: SQLiteStore(":memory:"), "InMemoryStore"),
    ],
)
def test_mistakes_name_their_fix(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
