"""What saving and recalling cost: python3 -m tests.benchmarks.memory [ENTRIES ...]"""

import contextlib
import itertools
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

from crewai_py.memory import FileStore, InMemoryStore, Memory, MemoryEntry, SQLiteStore

BATCH, DIMENSIONS = 1000, 384
BARE = "SELECT content FROM notes WHERE notes MATCH ? ORDER BY rank LIMIT 8"
chance = random.Random(6)
WORDS = ["".join(chance.choices("bcdfghkmpvwz", k=7)) for _ in range(50_000)]
# Zipf's law, from the 50th word on: those before it would be stop words.
ODDS = list(itertools.accumulate(1 / (rank + 50) for rank in range(len(WORDS))))


def text(words):
    return " ".join(chance.choices(WORDS, cum_weights=ODDS, k=words))


def seconds(function, *args, **keywords):
    """Of CPU, on all threads, so it leaves out waits for the disk and for other programs."""
    start = time.process_time()
    function(*args, **keywords)
    return time.process_time() - start


def median_ms(function, queries):
    return 1000 * statistics.median(seconds(function, query) for query in queries)


def ingest(memory, texts):
    for start in range(0, len(texts), BATCH):
        memory.save(map(MemoryEntry, texts[start : start + BATCH]))
    memory.recall(WORDS[-1])  # Two of the stores index at the first search.


def compare(memory, db, queries):
    """In turns, so that whatever else the machine does slows both alike."""

    def bare(query):
        return db.execute(BARE, [" OR ".join(set(query.split()))]).fetchall()

    pairs = [(seconds(memory.recall, query), seconds(bare, query)) for query in queries]
    ours, theirs = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    return f"{ours:.1f} ms against {theirs:.1f} ({ours / theirs:.2f}x)"


def measure_text(folder, db, count):
    texts = [text(30) for _ in range(count)]
    queries = {words: [text(words) for _ in range(60)] for words in (2, 6, 100)}
    db.execute("CREATE VIRTUAL TABLE notes USING fts5(content)")
    with db:
        filling = seconds(db.executemany, "INSERT INTO notes VALUES (?)", zip(texts))
    print(f"{count:,} entries; recall with {list(queries)} words; FTS5 ingest {filling:.1f} s")
    for store in (SQLiteStore(folder / "m.db"), FileStore(folder / "m.jsonl"), InMemoryStore()):
        memory = Memory(store)
        filling = seconds(ingest, memory, texts)
        recalls = [compare(memory, db, each) for each in queries.values()]
        one = median_ms(memory.remember, texts[:30])
        small = Memory(store, scope="small")
        ingest(small, texts[:100])
        print(
            f"  {type(store).__name__}: ingest {filling:.1f} s; recall {', '.join(recalls)}; "
            f"remember {one:.1f} ms; recall in a scope of 100 beside it "
            f"{median_ms(small.recall, queries[6]):.1f} ms; "
            f"erase {seconds(small.erase, scope='small'):.1f} s"
        )
        if path := getattr(store, "path", None):
            first = seconds(Memory(type(store)(path)).recall, WORDS[0])
            print(f"    {path.stat().st_size / 1e6:.0f} MB; first recall on opening {first:.2f} s")
        getattr(store, "close", bool)()


def measure_vectors(folder, count):
    vectors = [[chance.gauss(0, 1) for _ in range(DIMENSIONS)] for _ in range(997)]
    with SQLiteStore(folder / "vectors.db") as store:
        memory = Memory(store, embedder=lambda texts: [vectors[hash(t) % 997] for t in texts])
        filling = seconds(ingest, memory, [text(30) for _ in range(count)])
        recall = median_ms(memory.recall, [text(6) for _ in range(7)])
    print(f"  SQLiteStore, {DIMENSIONS} dimensions: ingest {filling:.1f} s; recall {recall:.0f} ms")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or [10_000, 100_000]):
        with tempfile.TemporaryDirectory() as scratch:
            with contextlib.closing(sqlite3.connect(f"{scratch}/bare.db")) as fts5:
                measure_text(Path(scratch), fts5, size)
            measure_vectors(Path(scratch), size)
