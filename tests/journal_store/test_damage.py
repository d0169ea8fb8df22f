"""A journal that was changed by hand, and files and disks that fail."""

import contextlib
import os
import signal
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py import JournalError
from crewai_py.journal import SQLiteJournal
from tests.journal_store.helpers import ids, outcome, pause, say, shop, tell

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
LAST = "(SELECT max(number) FROM entries)"


def edit(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("UPDATE entries SET body = replace(body, '500', '900')", "entry 1 was changed"),
        ("UPDATE entries SET body = body || ' ' WHERE number = 3", "entry 3 was changed"),
        ("UPDATE entries SET body = NULL WHERE number = 1", "entry 1 was changed"),
        ("UPDATE entries SET body = CAST(x'ff' AS TEXT) WHERE number = 1", "entry 1 was changed"),
        ('UPDATE entries SET body = \'{"type":"x"}\' WHERE number > 1', "entry 2 was changed"),
        ("UPDATE entries SET hash = 'f' WHERE number = 2", "entry 2 was changed"),
        ("DELETE FROM entries WHERE number = 2", "entry 2 is missing"),
        (f"DELETE FROM entries WHERE number = {LAST}", r"entry \d+ is missing"),
        ("DELETE FROM entries", "entry 1 is missing"),
        (
            "UPDATE entries SET number = -number WHERE number IN (2, 3);"
            "UPDATE entries SET number = 5 + number WHERE number < 0",
            "entry 2 was changed or moved",
        ),
        (f"INSERT INTO entries SELECT 1, {LAST} + 1, hash, body FROM entries LIMIT 1", "changed"),
    ],
    ids=range(11),
)
def test_a_changed_run_is_neither_verified_nor_resumed_and_hides_no_other(sqlite, script, told):
    pause(sqlite)
    edit(sqlite.path, script)
    say(sqlite, "hi", "sound")
    for use in (sqlite.verify, sqlite.entries, lambda id: shop(sqlite).kickoff(run_id=id)):
        with pytest.raises(JournalError, match=told):
            use("r")
    assert ids(sqlite.runs()) == ["sound", "r"]
    assert isinstance(sqlite.export("r"), str)
    sqlite.delete("r")
    assert sqlite.verify("sound")


def test_a_tail_that_was_cut_off_with_care_is_found_only_by_the_head_hash(sqlite):
    say(sqlite, "refund 5", "r")
    head, third = sqlite.verify("r"), sqlite.entries("r")[2].hash
    cut = "DELETE FROM entries WHERE number > 3; UPDATE runs SET outcome = 0, length = 3, hash = "
    edit(sqlite.path, f"{cut} '{third}'")
    assert sqlite.verify("r") == third
    with pytest.raises(JournalError, match="cut off after entry 3"):
        sqlite.verify("r", head=head)


def test_a_run_cannot_be_passed_off_under_another_id(sqlite):
    say(sqlite, "hi", "r")
    edit(sqlite.path, "UPDATE runs SET run_id = 'other'")
    with pytest.raises(JournalError, match="damaged"):
        sqlite.verify("other")


def overwrite(start, end):
    def spoil(path):
        data = bytearray(path.read_bytes())
        data[start:end] = b"\xa5" * len(data[start:end])
        path.write_bytes(data)

    return spoil


def replace_by_database(path):
    path.unlink()
    edit(path, "CREATE TABLE runs (distance)")


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (overwrite(0, 100), "corrupt or is not a journal"),
        (overwrite(4096, None), "corrupt: restore"),
        (lambda path: os.truncate(path, 9000), "corrupt: restore"),
        (lambda path: path.write_text("name,amount\n" * 50), "not a journal"),
        (replace_by_database, "a database of another kind"),
        (lambda path: edit(path, "PRAGMA user_version = 2"), "format 2.*Upgrade"),
    ],
    ids=["header", "pages", "cut", "text", "foreign", "newer"],
)
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(sqlite, spoil, told):
    say(sqlite, "hi", "r")
    sqlite.close()
    spoil(sqlite.path)
    before, crew = sqlite.path.read_bytes(), shop(sqlite)
    for use in (sqlite.runs, lambda: sqlite.delete("r"), lambda: crew.kickoff({"say": "hi"})):
        with pytest.raises(JournalError, match=told) as caught:
            use()
        assert str(sqlite.path) in str(caught.value)
    sqlite.close()
    assert (sqlite.path.read_bytes(), crew.agents[0].llm.requests) == (before, [])


def test_an_entry_of_a_newer_format_is_refused_but_can_be_exported(sqlite, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr("crewai_py.journal.chain.VERSION", 2)
        pause(sqlite)
    before = sqlite.export("r")
    with pytest.raises(JournalError, match=r"format 2.*Upgrade"):
        say(sqlite, "refund 500", "r")
    assert "Upgrade" in sqlite.runs()[0].error
    assert sqlite.export("r") == before


def test_a_missing_folder_is_not_made_and_a_folder_is_not_a_journal(tmp_path):
    with SQLiteJournal(tmp_path / "volume" / "runs.db") as journal:
        with pytest.raises(JournalError, match="folder does not exist"):
            say(journal, "hi")
        (tmp_path / "volume").mkdir()
        assert say(journal, "hi").raw == "Done: hi"
    with pytest.raises(JournalError, match="the path is a file's"):
        SQLiteJournal(tmp_path).runs()


def test_a_locked_file_can_be_read_and_its_run_goes_on_later(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db", timeout=0.02) as journal:
        journal.decide("r", pause(journal))
        head, refunds = journal.verify("r"), []
        with contextlib.closing(sqlite3.connect(journal.path, check_same_thread=False)) as other:

            def refund_and_lock(amount):
                refunds.append(amount)
                other.execute("BEGIN IMMEDIATE")

            for _ in range(2):  # In the middle of a run, then at its start.
                with pytest.raises(JournalError, match=r"locked.*timeout="):
                    shop(journal, refund_and_lock).kickoff(run_id="r")
            assert journal.verify("r", head)
            assert journal.run("r").status == "interrupted"
        [doubt] = outcome(shop(journal, refunds.append).kickoff, run_id="r").pending
        assert (doubt.kind, refunds) == ("in_doubt", [500])


def test_a_delete_that_cannot_wipe_the_log_says_so(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db", timeout=0.02) as journal:
        say(journal, "hi", "r")
        with contextlib.closing(sqlite3.connect(journal.path)) as other:
            other.executescript("BEGIN; SELECT * FROM runs")
            with pytest.raises(JournalError, match="deleted, but its text cannot be wiped"):
                journal.delete("r")
        assert journal.runs() == []


@pytest.mark.slow
def test_journals_of_one_file_delete_at_the_same_time(tmp_path):
    def run_and_delete(name):
        with SQLiteJournal(tmp_path / "runs.db") as journal:
            for _ in range(10):
                say(journal, "hi", name)
                journal.delete(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_and_delete, "abcd"))
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        assert journal.runs() == []


def fill_the_disk(journal, room):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    usual, refunds = resource.getrlimit(resource.RLIMIT_FSIZE), []
    crew = shop(journal, refunds.append, reviewer=lambda doubt: False)
    rows = [{"say": f"refund {n}"} for n in range(40)]
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    full = outcome(crew.kickoff_for_each, rows, run_id="b")
    tell(f"{full.stopped if hasattr(full, 'stopped') else full!r}")
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    tell([crew.kickoff_for_each(rows, run_id="b").counts, len(refunds) - len(set(refunds))])


@posix
@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 40_000, 150_000, 300_000, 450_000, 700_000])
def test_a_full_disk_stops_the_work_loses_nothing_and_repeats_no_tool(sqlite, spawn, room):
    say(sqlite, "hi", "old")
    head = sqlite.verify("old")
    sqlite.close()
    child = spawn(fill_the_disk, sqlite, room)
    told = child.hear()
    assert told.startswith("JournalError") and "disk may be full" in told
    assert child.hear() == [{"completed": 40}, 0]
    assert sqlite.verify("old") == head
    assert len({sqlite.verify(run.run_id) for run in sqlite.runs()}) == 42


def write_where_it_is_forbidden():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with SQLiteJournal(folder / "old.db") as old:
            say(old, "hi", "r")
        for path in (*folder.iterdir(), folder):
            path.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Modes do not hold for root.
        errors = [outcome(say, each, "hi") for each in (old, SQLiteJournal(folder / "new.db"))]
        errors.append(outcome(old.runs))
        os.seteuid(user)
        for path in (*folder.iterdir(), folder):
            path.chmod(0o700)
        with old:
            tell([[repr(error) for error in errors], ids(old.runs())])


@posix
@pytest.mark.slow
def test_a_read_only_folder_gives_a_clear_error(spawn):
    errors, kept = spawn(write_where_it_is_forbidden).hear()
    assert all("JournalError" in error and "you may write" in error for error in errors), errors
    assert kept == ["r"]
