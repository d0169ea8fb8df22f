import collections
import contextlib
import multiprocessing
import os
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py.journal import SQLiteJournal
from crewai_py.memory import (
    FileStore,
    InMemoryStore,
    Memory,
    MemoryEntry,
    SQLiteStore,
    StoreError,
    check_store,
)
from tests.memory.helpers import (
    assert_holds_the_sample,
    assert_survives_kills,
    contents,
    topics,
    writer,
)

SAMPLES = {FileStore: "memory-1.jsonl", SQLiteStore: "memory-1.db"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def sample(kind, folder):
    return Path(shutil.copy(Path(__file__).with_name("samples") / SAMPLES[kind], folder))


@pytest.mark.slow
def test_the_stores_conform(store):
    store.save("mine", [entry := MemoryEntry("lamp")])
    check_store(store)
    assert (store.scopes(), store.entries("mine")) == (["mine"], [entry])


def test_the_checks_name_what_a_store_gets_wrong():
    class Careless(InMemoryStore):
        def save(self, scope, entries, *, replace=()):
            super().save(scope.lower(), entries)

    with pytest.raises(AssertionError, match=r"(?s)Careless.*sources are replaced.*never mix"):
        check_store(Careless())


@posix
def test_nothing_is_made_before_the_first_use_and_then_it_is_private(kind, tmp_path):
    memory = Memory(kind(tmp_path / "new" / "memory"))
    assert list(tmp_path.iterdir()) == []
    memory.remember("lamp")
    memory.store.compact()
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "new").iterdir()} == {0o600}


def test_two_stores_on_one_file_see_each_others_writes(kind, tmp_path):
    one = Memory(kind(tmp_path / "m"), embedder=topics)
    two = Memory(pickle.loads(pickle.dumps(one.store)), embedder=topics)
    hound = one.remember("hound")
    two.remember("sedan")
    assert contents(one.recall("car") + two.recall("dog")) == ["sedan", "hound"]
    one.forget(hound)
    one.store.compact()
    two.remember("tea")
    assert contents(one.entries()) == ["tea", "sedan"]


def test_the_sample_of_format_1_opens_whole(kind, tmp_path):
    assert_holds_the_sample(kind(sample(kind, tmp_path)))


def test_a_newer_format_is_refused_and_left_alone(kind, tmp_path):
    path = sample(kind, tmp_path)
    if kind is FileStore:
        path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 2'))
    else:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"format 2.*Upgrade"):
        Memory(kind(path)).remember("lamp")
    assert path.read_bytes() == before


def test_a_path_that_holds_something_else_is_refused_and_left_alone(kind, tmp_path):
    (tmp_path / "notes").write_text("My shopping list, with no newline")
    (tmp_path / "data").write_text('{"a": 1}\n')
    with SQLiteJournal(tmp_path / "runs") as journal:
        journal.runs()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "folder").mkdir()
    for name in ("notes", "data", "runs", "folder", "notes/below"):
        with pytest.raises(StoreError, match=name.split("/")[-1]):
            Memory(kind(tmp_path / name)).remember("lamp")
    assert {path: path.read_bytes() for path in before} == before


def test_a_locked_database_can_be_read_and_says_why_it_cannot_be_written(tmp_path):
    with SQLiteStore(tmp_path / "m", timeout=0.05) as store:
        memory = Memory(store)
        lamp = memory.remember("lamp")
        with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            assert memory.recall("lamp") == [lamp]
            with pytest.raises(StoreError, match="raise timeout="):
                memory.remember("desk")
            db.executescript("BEGIN; SELECT * FROM entries")  # It ends the write first.
            with pytest.raises(StoreError, match="cannot be wiped"):
                memory.erase(scope="owner:")
        assert memory.erase(scope="owner:") == 0


@pytest.mark.slow
def test_stores_of_one_file_wipe_it_at_the_same_time(tmp_path):
    def save_and_compact(name):
        with SQLiteStore(tmp_path / "m") as store:
            for _ in range(10):
                store.save("s", [MemoryEntry(name * 3000)])
                store.compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_compact, "abcd"))
    with SQLiteStore(tmp_path / "m") as store:
        assert len(store.entries("s")) == 40


@posix
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_share_a_store_that_is_in_use(kind, tmp_path):
    memory = Memory(kind(tmp_path / "m"))
    memory.remember("before")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=memory.remember, args=["child"]) for _ in range(4)]
    for child in children:
        child.start()
        memory.remember("parent")
    for child in children:
        child.join(30)
    assert collections.Counter(contents(memory.entries())) == {"before": 1, "child": 4, "parent": 4}


@pytest.mark.slow
def test_many_processes_write_at_once(kind, tmp_path):
    writers = [writer(kind.__name__, tmp_path / "m", f"w{n}", "20") for n in range(4)]
    assert [len(each.communicate()[0].split()) for each in writers] == [20] * 4
    assert len(kind(tmp_path / "m").entries("s")) == 4 * 20 * 3 + 1


@pytest.mark.slow
def test_killing_a_writer_loses_nothing_that_it_reported(kind, tmp_path):
    assert_survives_kills(kind.__name__, tmp_path / "m", lambda: kind(tmp_path / "m"), lives=15)
