"""A report is the same whichever journal it is read from."""

import re

import pytest

from crewai_py.journal import PostgresJournal, RedisJournal, SQLiteJournal
from crewai_py.observe import RunReport
from tests.observe import report_runs as runs
from tests.support import databases

pytestmark = pytest.mark.interop

JOURNALS = {
    "postgres": lambda: PostgresJournal(databases.postgres().database().connect),
    "redis": lambda: RedisJournal(databases.redis().database()),
}
TIMES_AND_IDS = re.compile(r"<svg.*?</svg>|[\d.]+ m?s\b|[\d: -]{19} UTC|\b[0-9a-f]{16}\b")


@pytest.mark.parametrize("kind", JOURNALS)
def test_a_shared_journal_gives_the_page_that_sqlite_gives(kind, tmp_path):
    def page(run, journal):
        run(journal=journal, run_id=run.__name__)
        return TIMES_AND_IDS.sub("", RunReport(journal, run.__name__).html)

    with JOURNALS[kind]() as shared, SQLiteJournal(tmp_path / "runs.db") as local:
        for run in runs.failed, runs.rejected, runs.paused, runs.flow, runs.hostile:
            assert page(run, shared) == page(run, local)
