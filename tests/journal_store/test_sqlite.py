"""One SQLite file, shared by threads and processes."""

import asyncio
import contextlib
import gc
import os
import random
import re
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py import ConfigError, RunBusy
from crewai_py.journal import SQLiteJournal
from tests.journal_store.helpers import (
    outcome,
    say,
    shop,
    tell,
)
from tests.journal_store.test_workers import hang_in_a_tool
from tests.support.server import eventually
from tests.support.shared import ROOT

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.mark.parametrize("path", [":memory:", "", None])
def test_a_journal_needs_a_file(path):
    with pytest.raises(ConfigError, match="file's path"):
        SQLiteJournal(path)


@pytest.mark.slow
def test_nothing_is_made_before_first_use_and_an_unclosed_journal_exits_cleanly(tmp_path):
    program = """
import os, threading
from crewai_py.journal import SQLiteJournal
journal = SQLiteJournal("runs.db")
assert (threading.active_count(), os.listdir()) == (1, [])
journal.runs()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-X", "dev", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=20)
    assert (done.returncode, done.stderr, [*tmp_path.iterdir()]) == (0, b"", [tmp_path / "runs.db"])


@posix
def test_every_file_is_private(sqlite, tmp_path):
    say(sqlite, "hi", "r")
    sqlite.export("r", tmp_path / "r.jsonl")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    names = ["r.jsonl", "runs.db", "runs.db-lock", "runs.db-shm", "runs.db-wal"]
    assert modes == dict.fromkeys(names, 0o600)


@posix
@pytest.mark.slow
def test_journals_that_are_closed_or_dropped_keep_no_file_open(tmp_path):
    say(None, "hi", reviewer=print)  # The engine's own loop has descriptors.
    descriptors = Path("/dev/fd")
    before = len([*descriptors.iterdir()])
    for n in range(10):
        say(SQLiteJournal(tmp_path / "runs.db"), "hi")
        with SQLiteJournal(tmp_path / "runs.db") as journal:
            assert len(journal.runs()) == n + 1
    gc.collect()
    assert len([*descriptors.iterdir()]) <= before + 8  # Other tests' loops may come and go.


def report_status(journal):
    tell(journal.run("r").status)


@posix
@pytest.mark.slow
def test_a_second_journal_on_the_file_sees_a_claim_and_closing_it_drops_none(sqlite, spawn):
    link, seen = sqlite.path.with_name("link.db"), []
    link.symlink_to(sqlite.path)

    def during(_):
        with SQLiteJournal(link) as second:
            seen.append(type(outcome(shop(second).kickoff, run_id="r")))
            say(second, "hi", "other")
        sqlite.close()
        seen.append(spawn(report_status, sqlite).hear())

    assert shop(sqlite, during).kickoff({"say": "refund 5"}, run_id="r").raw == "Done: refunded 5"
    assert seen == [RunBusy, "running"]


@pytest.fixture
def statements(monkeypatch):
    """All that connections run from now on."""
    statements, connect = [], sqlite3.connect

    def traced(*args, **keywords):
        db = connect(*args, **keywords)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return statements


def test_a_commit_reads_and_writes_its_run_once_and_sets_only_a_new_status(sqlite, statements):
    say(sqlite, "refund 5")
    statements.clear()
    say(sqlite, "refund 5")
    commits = statements.count("COMMIT")
    reads = [each for each in statements if each.startswith("SELECT") and "FROM runs" in each]
    updates = [each for each in statements if each.startswith("UPDATE runs")]
    assert 0 < len(updates) <= len(reads) <= commits
    assert sum(", status = " in each for each in updates) == 1


@pytest.mark.slow
def test_the_loop_goes_on_while_writes_wait_and_they_then_share_commits(sqlite, statements):
    crew = shop(sqlite)
    assert sqlite.runs() == []

    async def main():
        with contextlib.closing(sqlite3.connect(sqlite.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            runs = asyncio.gather(*(crew.kickoff_async({"say": "refund 5"}) for _ in range(50)))
            await asyncio.sleep(0.05)
            assert (await sqlite.runs_async(), runs.done()) == ([], False)
        return await runs

    assert {output.raw for output in asyncio.run(main())} == {"Done: refunded 5"}
    assert 0 < statements.count("COMMIT") < 50 * 4  # Alone, such a run commits 7 times.


@posix
def test_a_worker_that_lost_its_claim_adds_nothing(sqlite):
    def lose_the_claim(_):
        Path(f"{sqlite.path}-lock").unlink()
        outcome(shop(sqlite).kickoff, run_id="r")

    with pytest.raises(RunBusy, match="does not hold"):
        shop(sqlite, lose_the_claim).kickoff({"say": "refund 5"}, run_id="r")
    assert [pending.kind for pending in sqlite.run("r").pending] == ["in_doubt"]


def secrets_on_disk(journal):
    """Read in another process, since closing the file in this one would drop SQLite's locks."""
    program = "import sys\nfor p in sys.argv[1:]: sys.stdout.buffer.write(open(p, 'rb').read())"
    files = list(journal.path.parent.iterdir())
    data = subprocess.check_output([sys.executable, "-S", "-c", program, *files])
    return {int(number) for number in re.findall(rb"<secret (\d+)>", data)}


@pytest.mark.parametrize("count", [8, pytest.param(300, marks=pytest.mark.slow)])
def test_deleted_text_leaves_the_file_and_its_log(sqlite, count):
    chance = random.Random(1)
    rows = [{"say": f"<secret {n}>" * chance.choice([1, 3, 20, 500])} for n in range(count)]
    shop(sqlite).kickoff_for_each(rows, run_id="b", concurrency=20)
    left = chance.sample(range(count), count)
    while left:
        for _ in range(max(2, count // 10)):
            sqlite.delete(f"b-{left.pop()}")
        assert secrets_on_disk(sqlite) == set(left)
        assert all(sqlite.verify(f"b-{n}") for n in left)


@pytest.mark.slow
@pytest.mark.parametrize("same_object", [False, True])
def test_deletes_wait_for_a_backup_and_runs_do_not(sqlite, same_object):
    for n in range(3):
        say(sqlite, f"<secret {n}>", str(n))
    with (
        SQLiteJournal(sqlite.path, timeout=5) as other,
        ThreadPoolExecutor() as pool,
        contextlib.closing(sqlite3.connect(sqlite.path)) as backup,
    ):
        backup.executescript("BEGIN; SELECT * FROM runs")
        deletes = [pool.submit(sqlite.delete, run_id) for run_id in "01"]
        eventually(lambda: len(other.runs()) == 1)
        assert say(sqlite if same_object else other, "hi").raw == "Done: hi"
        assert not any(each.done() for each in deletes)
        backup.rollback()
        assert [each.result() for each in deletes] == [None, None]
        assert secrets_on_disk(sqlite) == {2}


@pytest.mark.parametrize("counted", [True, False], ids=["now", "as the first release left them"])
def test_deleted_entries_are_dropped_once_they_are_half_of_all(sqlite, counted):
    def blank_and_all():
        with contextlib.closing(sqlite3.connect(sqlite.path)) as db, db:
            if not counted:
                db.execute("UPDATE entries SET number = NULL WHERE run ISNULL")
            return db.execute("SELECT sum(run ISNULL), count(*) FROM entries").fetchone()

    for n in range(8):
        say(sqlite, "hi", str(n))
    each, seen = blank_and_all()[1] // 8, []
    for n in range(7):
        sqlite.delete(str(n))
        seen.append(tuple(count / each for count in blank_and_all()))
    assert seen == [(1, 8), (2, 8), (3, 8), (0, 4), (1, 4), (0, 2), (0, 1)]
    assert sqlite.verify("7")


@pytest.mark.slow
def test_the_space_of_deleted_runs_is_used_again(sqlite):
    sizes = []
    for _ in range(6):
        shop(sqlite).kickoff_for_each([{"say": "hi"}] * 100, run_id="b")
        sqlite.delete("b")
        sizes.append(sqlite.path.stat().st_size)
    assert sizes[-1] < 1.2 * sizes[0]


@pytest.mark.slow
def test_a_killed_workers_claim_ends_at_once(sqlite, spawn):
    child = spawn(hang_in_a_tool, sqlite)
    child.hear()
    child.close()
    assert sqlite.run("r").status == "interrupted"
