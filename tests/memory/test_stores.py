import collections
import contextlib
import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import time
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
from tests.memory.helpers import contents, topics
from tests.support.shared import ROOT

SAMPLES = {FileStore: "memory-1.jsonl", SQLiteStore: "memory-1.db"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def sample(kind, folder):
    return Path(shutil.copy(Path(__file__).with_name("samples") / SAMPLES[kind], folder))


def writer(kind, path, *args):
    command = [sys.executable, "-m", "tests.memory.writer", kind.__name__, path, *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)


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
    memory = Memory(kind(sample(kind, tmp_path)), embedder=topics, scope="ann")
    hound = MemoryEntry(
        "Zoë's hound is 3 years old.",
        id="1",
        source="chat",
        owner="ann",
        metadata={"task": "Greet"},
        created_at=1790000000.5,
        expires_at=9e9,
        embedder="a function",
    )
    assert memory.recall("puppy") == memory.recall("zoe") == [hound]
    assert [entry.id for entry in memory.entries()] == ["3", "1"]
    assert [entry.id for entry in memory.recall("北京", scope="team/東")] == ["1"]
    # Stored terms must be today's, or old entries would no longer be found.
    [entry] = memory.entries(source="words")
    assert all(memory.store.search("ann", [term], 9).count(entry) for term in entry.terms())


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
    writers = [writer(kind, tmp_path / "m", f"w{n}", "20") for n in range(4)]
    assert [len(each.communicate()[0].split()) for each in writers] == [20] * 4
    assert len(kind(tmp_path / "m").entries("s")) == 4 * 20 * 3 + 1


@pytest.mark.slow
def test_killing_a_writer_loses_nothing_that_it_reported(kind, tmp_path):
    chance, reported = random.Random(6), set()
    for life in range(15):
        with writer(kind, tmp_path / "m", f"w{life}") as process:
            reported.add(process.stdout.readline().strip())
            time.sleep(chance.uniform(0, 0.06))
            process.kill()
            reported.update(line.strip() for line in process.stdout if line.endswith("\n"))
        store = kind(tmp_path / "m")
        sizes = collections.Counter(entry.source for entry in store.entries("s"))
        assert sizes.pop("last") == 1
        assert set(sizes.values()) == {3}
        assert reported <= set(sizes)
        assert len(store.search("s", list(sizes)[:1], 9)) == 4
