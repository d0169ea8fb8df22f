import collections
import random
import subprocess
import sys
import time

from crewai_py.memory import Memory, MemoryEntry
from tests.support.shared import ROOT

TOPICS = [("dog", "puppy", "hound"), ("car", "automobile", "sedan"), ("tea", "drink", "oolong")]


def topics(texts):
    """An embedder that knows a few synonyms."""
    return [[sum(word in text.lower() for word in topic) for topic in TOPICS] for text in texts]


def contents(entries):
    return [entry.content for entry in entries]


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def writer(kind, path, *args):
    command = [sys.executable, "-m", "tests.memory.writer", kind, path, *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def assert_holds_the_sample(store):
    memory = Memory(store, embedder=topics, scope="ann")
    hound = MemoryEntry(
        "Zoë's hound is 3 years old.",
        id="1",
        source="chat",
        owner="ann",
        metadata={"task": "Greet"},
        created_at=1790000000.5,
        expires_at=9e9,
    )
    assert memory.recall("puppy") == memory.recall("zoe") == [hound]
    assert memory.recall("puppy")[0].embedder == "a function"
    assert [entry.id for entry in memory.entries()] == ["3", "1"]
    assert [entry.id for entry in memory.recall("北京", scope="team/東")] == ["1"]
    # Stored terms must be today's, or old entries would no longer be found.
    [entry] = memory.entries(source="words")
    assert all(memory.store.search("ann", [term], 9).count(entry) for term in entry.terms())


def assert_survives_kills(kind, place, reopen, lives):
    chance, reported = random.Random(6), set()
    for life in range(lives):
        with writer(kind, place, f"w{life}") as process:
            reported.add(process.stdout.readline().strip())
            time.sleep(chance.uniform(0, 0.06))
            process.kill()
            reported.update(line.strip() for line in process.stdout if line.endswith("\n"))
        store = reopen()
        sizes = collections.Counter(entry.source for entry in store.entries("s"))
        assert sizes.pop("last") == 1
        assert set(sizes.values()) == {3}
        assert reported <= set(sizes)
        assert len(store.search("s", list(sizes)[:1], 9)) == 4
