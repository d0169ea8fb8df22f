"""Searching, and keeping the index in step with the documents."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from crewai_py import ConfigError, ToolContext, ToolError
from crewai_py.knowledge import Knowledge, Passage
from crewai_py.memory import FileStore, InMemoryStore, Memory, SQLiteStore, StoreError
from tests.knowledge.helpers import SAMPLES, found, write
from tests.support.shared import ROOT

HANDBOOK = ROOT / "examples/data/handbook"


@pytest.fixture(scope="module")
def handbook():
    return Knowledge(HANDBOOK)


@pytest.fixture
def docs(tmp_path):
    for name in ("apple", "pear", "plum"):
        write(tmp_path / f"docs/{name}.txt", f"{name} fruit")
    return tmp_path / "docs"


@pytest.mark.parametrize(
    ("question", "citation", "answer"),
    [
        ("How long is parental leave?", "leave.md, Leave at Larkspur Lamps > Parental", "20 weeks"),
        ("I lost my laptop", "it-security.html, IT security > Lost devices", "4410"),
        ("Who manages Gdansk?", "offices.csv, row 4", "Marek"),
        ("What is the training budget?", "benefits.json, $[0]", "£900"),
        ("Hotel limit in Portugal?", "travel-limits.xlsx, sheet Limits, row 5", "£110"),
        ("Can I work abroad?", "remote-work.docx, Remote work > Working abroad", "20 working"),
    ],
)
def test_a_question_finds_its_passage_and_place(handbook, question, citation, answer):
    best = handbook.search(question)[0]
    assert best.citation.startswith(f"handbook/{citation}")
    assert answer in best.text
    assert str(best.as_fact()) == f"{best.text} ({best.citation})"
    assert handbook.ingest().warnings == ()


def test_a_search_keeps_to_its_budget(handbook):
    every = handbook.search("days", limit=50)
    assert len(every) > len(handbook.search("days", limit=2)) == 2
    room = len(str(every[0])) + len(str(every[1]))
    assert handbook.search("days", max_chars=room) == every[:2]
    [cut] = handbook.search("days", max_chars=(room := len(str(every[0])) - 5))
    assert (len(str(cut)), cut.text[-1]) == (room, "…")
    assert handbook.search("zebra") == handbook.search(" ") == handbook.search('"*(') == []


def test_the_tool_gives_passages_and_their_facts():
    tool = Knowledge(texts={"Parking": "Bikes go in the yard."}).as_tool(name="rules")
    passage, result = Passage("Bikes go in the yard.", "Parking", "line 1"), tool("bike")
    assert (result.output, list(result.facts)) == (str(passage), [passage.as_fact()])
    assert (tool.spec.name, tool.idempotent) == ("rules", True)
    assert tool.spec.description == "Search these documents: Parking."
    assert tool("zebra").output.startswith("Nothing found")


def test_the_tool_tells_the_user_of_a_path_and_not_the_model(tmp_path, caplog):
    with pytest.raises(ToolError) as caught:
        Knowledge(tmp_path / "gone").as_tool()("x", context=(context := ToolContext()))
    assert "gone" in caplog.text
    assert "gone" not in f"{caught.value} {context.warnings[0]}"


@pytest.mark.parametrize("kind", [FileStore, SQLiteStore])
def test_a_stored_index_reads_only_what_has_changed(docs, tmp_path, kind):
    looked_at = []

    def again():
        looked_at.clear()
        note = lambda done, total, name: looked_at.append(name)  # noqa: E731
        return Knowledge(docs, store=kind(tmp_path / "index"), on_progress=note)

    assert again().ingest().passages == 3
    assert (again().ingest().read, looked_at) == ((), [])
    write(docs / "apple.txt", "quince fruit")
    write(docs / "pear.txt", "pear fruit", age=30)
    (docs / "plum.txt").unlink()
    report = again().ingest()
    assert (report.read, report.removed) == (("docs/apple.txt",), ("docs/plum.txt",))
    assert sorted(found(again(), "fruit")) == ["pear fruit", "quince fruit"]
    assert looked_at == []


def test_a_change_that_keeps_size_and_time_is_seen(tmp_path):
    knowledge = Knowledge(path := write(tmp_path / "a.txt", "one", age=0))
    assert found(knowledge, "one") == ["one"]
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found(knowledge, "one two") == ["two"]


def test_a_file_that_breaks_leaves_the_index_until_it_is_mended(docs):
    knowledge = Knowledge(docs)
    for content, hits, warnings in [
        ("fig", ["fig"], 0),
        (b"fig\xff", [], 1),
        ("figs", ["figs"], 0),
    ]:
        write(docs / "a.txt", content)
        assert (found(knowledge, "fig"), len(knowledge.ingest().warnings)) == (hits, warnings)


def test_objects_on_one_store_leave_each_other_alone(docs):
    store = InMemoryStore()
    (memory := Memory(store)).remember("remembered fruit")
    others = [Knowledge(docs / "pear.txt", store=store), Knowledge(texts="fig fruit", store=store)]
    others += [Knowledge(texts="lime fruit", store=store), Knowledge(docs, store=store)]
    assert [len(found(each, "fruit")) for each in others] == [1, 1, 1, 3]
    before = store.scopes()
    (small := Knowledge(docs, store=store, chunk_chars=100)).ingest()
    small.clear()
    assert store.scopes() == before
    assert [len(found(each, "fruit")) for each in [*others, small]] == [1, 1, 1, 3, 3]
    assert [entry.content for entry in memory.recall("fruit")] == ["remembered fruit"]


def test_an_index_that_was_cleared_elsewhere_is_made_again(docs):
    store = InMemoryStore()
    serving = Knowledge(docs, store=store)
    assert len(found(serving, "fruit")) == 3
    Knowledge(docs, store=store).clear()
    assert len(found(serving, "fruit")) == 3


def test_a_named_index_follows_new_settings_and_sources(docs):
    same = {"store": InMemoryStore(), "name": "fruit"}
    write(docs / "long.txt", "A sentence. " * 20)
    assert Knowledge(docs, **same).ingest().passages == 4
    assert Knowledge(docs, chunk_chars=100, **same).ingest().passages == 6
    report = Knowledge(docs, texts="fig", chunk_chars=100, **same).ingest()
    assert report.read == ("text 1",)
    assert found(Knowledge(texts="fig", **same), "fig fruit") == ["fig"]


def test_an_embedder_finds_by_meaning_and_a_changed_one_embeds_again(docs):
    def embedder(*words):
        return lambda texts: [
            [float(w in t.replace("purple", "plum")) for w in words] for t in texts
        ]

    same = {"store": InMemoryStore(), "name": "fruit"}
    assert found(Knowledge(docs, **same), "purple") == []
    for words in [("apple", "pear", "plum"), ("plum", "apple", "pear"), ("pear", "plum")]:
        assert found(Knowledge(docs, embedder=embedder(*words), **same), "purple") == ["plum fruit"]


def test_an_index_in_the_first_format_opens(tmp_path):
    store = FileStore(shutil.copy(SAMPLES / "index-1.jsonl", tmp_path))
    texts = {"Parking": "# Bikes\n\nBikes go in the yard."}
    knowledge = Knowledge(texts=texts, name="sample", store=store)
    assert knowledge.ingest().read == ()
    assert knowledge.search("yard") == [Passage(texts["Parking"], "Parking", "Bikes, lines 1-3")]


def test_an_index_in_the_first_format_stops_serving_what_was_hidden_or_misread(tmp_path):
    store = FileStore(shutil.copy(SAMPLES / "index-1-files.jsonl", tmp_path))
    assert "SECRET" in str(store.entries("knowledge:sample"))
    write(tmp_path / "d/a.html", "<p>Lamp costs 40. <span hidden>SECRET</span></p>")
    write(tmp_path / "d/b.csv", "Comment\nGood, but slow\nBad, very bad\nFine\n")
    write(tmp_path / "d/c.txt", "Bikes go in the yard.")
    knowledge = Knowledge(tmp_path / "d", name="sample", store=store)
    assert knowledge.ingest().read == ("d/a.html", "d/b.csv")
    assert found(knowledge, "lamp") == ["Lamp costs 40."]
    assert found(knowledge, "bad") == ["Comment\nGood, but slow\nBad, very bad\nFine"]
    assert Knowledge(tmp_path / "d", name="sample", store=store).ingest().read == ()


def test_a_changed_reader_reads_again_though_its_name_and_the_file_are_the_same(tmp_path):
    same = {"sources": write(tmp_path / "a.pdf", "%PDF"), "store": InMemoryStore()}
    assert found(Knowledge(**same, readers={".pdf": lambda _: "old words"}), "words") == [
        "old words"
    ]
    assert found(Knowledge(**same, readers={".pdf": lambda _: "new words"}), "words") == [
        "new words"
    ]
    assert Knowledge(**same, readers={".pdf": lambda _: "new words"}).ingest().read == ()


def test_two_indexes_of_one_name_never_serve_each_others_passages(tmp_path):
    store = InMemoryStore()
    anns, bos = (
        Knowledge(write(tmp_path / who / "pay.txt", f"{who} earns"), store=store, name="docs")
        for who in ("Ann", "Bo")
    )
    assert [found(each, "earns") for each in (anns, bos, anns)] == [
        ["Ann earns"],
        ["Bo earns"],
        ["Ann earns"],
    ]


def test_a_named_file_that_cannot_be_read_fails_every_ingest(tmp_path):
    knowledge = Knowledge(write(tmp_path / "a.json", "{"))
    for _ in range(2):
        with pytest.raises(ConfigError, match="not valid JSON"):
            knowledge.ingest(lazy=True)


class DyingStore(InMemoryStore):
    writes_left = -1

    def save(self, *args, **keywords):
        self.writes_left -= 1
        if self.writes_left == -1:
            raise StoreError("killed")
        super().save(*args, **keywords)


def test_an_ingest_that_dies_between_any_two_writes_leaves_nothing_wrong(docs):
    for writes in itertools.count():
        store = DyingStore()
        Knowledge(docs, store=store).ingest()
        write(docs / "apple.txt", "quince fruit")
        write(docs / "new.txt", "fig fruit")
        (docs / "plum.txt").unlink()
        store.writes_left = writes
        try:
            Knowledge(docs, store=store).ingest()
            break
        except StoreError:  # Undoing the changes is what a careless record would miss.
            write(docs / "apple.txt", "apple fruit")
            write(docs / "plum.txt", "plum fruit")
            (docs / "new.txt").unlink()
        hits = found(Knowledge(docs, store=store), "fruit")
        assert sorted(hits) == ["apple fruit", "pear fruit", "plum fruit"]
    assert writes > 3


INGEST = """
import sys
from crewai_py import knowledge, memory
store = getattr(memory, sys.argv[1])(sys.argv[2])
knowledge.Knowledge(sys.argv[3], store=store).ingest(on_progress=lambda *_: print(flush=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FileStore, SQLiteStore])
def test_a_killed_process_leaves_nothing_wrong(tmp_path, kind):
    chance, index, docs = random.Random(1), tmp_path / "index", tmp_path / "docs"
    for version in range(2, 5):
        for n in range(12):
            write(docs / f"{n}.jsonl", f'"fruit v{version}"\n' * (150 - version))
        command = [sys.executable, "-c", INGEST, kind.__name__, index, docs]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
            for _ in range(chance.randint(2, 8)):
                assert child.stdout.readline()
            time.sleep(chance.random() / 50)
            child.kill()
    hits = Knowledge(docs, store=kind(index)).search("fruit", limit=5000, max_chars=10**6)
    assert [hit.text for hit in hits] == ["fruit v4"] * 12 * 146
