"""`samples/paused-1.db` is this flow under commit 0590522, paused in the middle of a wave."""

import shutil
from collections import deque
from pathlib import Path

from crewai_py import Flow
from crewai_py.flow import and_, listen, start
from crewai_py.journal import SQLiteJournal


class Jobs(Flow):
    @start()
    def plan(self):
        jobs = [{"tries": []}, {"tries": []}]
        self.state.update(jobs=jobs, current=jobs[0], queue=deque(jobs), log="." * 300)
        return jobs[0]

    @listen(plan)
    def work(self, job):
        job["tries"].append("work")
        self.state["queue"][1]["tries"].append("queued")
        self.state["log"] += "!"

    @listen(work)
    def retry(self):
        self.state["current"]["tries"].append("retry")

    @listen(work)
    def confirm(self):
        self.state["jobs"][0]["tries"].append(self.ask("Go on?", bool))

    @listen(and_(retry, confirm))
    def report(self):
        self.state["current"]["tries"].append("report")
        return [job["tries"] for job in self.state["jobs"]], self.state["log"][299:]


def test_it_resumes_with_the_sharing_that_it_had_and_no_other(tmp_path):
    sample = Path(__file__).parent / "samples" / "paused-1.db"
    with SQLiteJournal(shutil.copy(sample, tmp_path)) as journal:
        journal.decide("r", *journal.run("r").pending, approve=True)
        for _ in range(2):
            tries, log = Jobs(journal=journal).kickoff(run_id="r")
            assert (tries, log) == ([["work", "retry", True, "report"], []], ".!")
