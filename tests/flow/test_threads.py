"""What a step leaves running writes to its own run, or to nothing."""

import asyncio
import contextvars
import threading

import pytest

from crewai_py import CancelToken, ConfigError, Flow, LimitExceeded, Limits, RunCancelled
from crewai_py.flow import listen, start


@pytest.mark.slow
@pytest.mark.parametrize("when", ["between the runs", "in the next run"])
@pytest.mark.parametrize(
    ("how", "mode"),
    [
        *(("cancel", each) for each in ("plain", "journalled", "beside another")),
        ("deadline", "plain"),
    ],
)
def test_a_stopped_step_no_longer_reaches_the_state(when, how, mode, journal):
    token, go, written = CancelToken(), threading.Event(), threading.Event()

    def let_it_write():
        go.set()
        assert written.wait(10)

    def fetch(self):
        held = self.state
        if held["user"] == "ann":
            token.cancel()
            go.wait(10)
            for state in (held, self.state):
                state["found"].append("Ann's")
                state["last"] = "Ann's"
            self.state = {"user": "ann", "found": ["Ann's"]}
            written.set()
        elif when == "in the next run":
            let_it_write()

    steps = {"fetch": start()(fetch)}
    steps |= {"other": start()(lambda self: None)} if mode == "beside another" else {}
    options = {"journal": journal} if mode == "journalled" else {}
    options |= {"limits": Limits(seconds=1)} if how == "deadline" else {}
    flow = type("Lookup", (Flow,), steps)({"found": []}, **options)
    with pytest.raises(RunCancelled if how == "cancel" else LimitExceeded):
        flow.kickoff({"user": "ann"}, cancel=token if how == "cancel" else None)
    first = flow.output
    flow.state["mine"] = True
    if when == "between the runs":
        let_it_write()
    flow.kickoff({"user": "bob"})
    assert flow.state == {"found": [], "mine": True, "user": "bob"}
    assert first.state["found"] == []


@pytest.mark.slow
@pytest.mark.parametrize("journalled", [False, True])
@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("started", ["before the stop", "after the stop"])
def test_a_plain_thread_of_a_stopped_step_is_refused_the_state(started, how, journalled, journal):
    token, go, tried, refusals = CancelToken(), threading.Event(), threading.Event(), []

    class Lookup(Flow):
        @start()
        def fetch(self):
            if self.state["user"] == "bob":
                go.set()
                assert tried.wait(10)
                return
            thread = threading.Thread(target=self.write_late)
            if started == "before the stop":
                thread.start()
            token.cancel()
            go.wait(10)
            if started == "after the stop":
                thread.start()

        def write_late(self):
            go.wait(10)
            try:
                self.state["found"].append("Ann's")
            except ConfigError as error:
                refusals.append(str(error))
            tried.set()

    limits = Limits(seconds=1) if how == "deadline" else Limits()
    flow = Lookup({"found": []}, journal=journal if journalled else None, limits=limits)
    with pytest.raises(RunCancelled if how == "cancel" else LimitExceeded):
        flow.kickoff({"user": "ann"}, cancel=token if how == "cancel" else None)
    flow.kickoff({"user": "bob"})
    assert flow.state == {"found": [], "user": "bob"}
    assert ["was cancelled or ran out of time" in each for each in refusals] == [True]


@pytest.mark.parametrize("journalled", [False, True])
def test_a_task_that_one_step_starts_and_the_next_awaits_writes_to_the_state(journalled, journal):
    class Prefetch(Flow):
        @start()
        async def begin(self):
            async def fetch():
                await self.go.wait()
                self.state["page"] = "fetched"

            self.go = asyncio.Event()
            self.task = asyncio.create_task(fetch())

        @listen(begin)
        async def use(self):
            self.go.set()
            await self.task
            return self.state

    assert Prefetch(journal=journal if journalled else None).kickoff() == {"page": "fetched"}


def test_what_a_finished_run_left_running_does_not_reach_the_next():
    class Leaving(Flow):
        @start()
        def begin(self):
            self.context = contextvars.copy_context()
            return dict(self.state)

    (flow := Leaving()).kickoff()
    flow.context.run(lambda: flow.state.update(late=True))
    assert flow.kickoff() == {}


def test_a_write_that_belongs_to_no_parallel_step_is_refused_and_a_read_is_not():
    def in_thread(work):
        def step(self):
            (thread := threading.Thread(target=work, args=[self])).start()
            thread.join()

        return type("Two", (Flow,), {"a": start()(step), "b": start()(lambda self: None)})

    seen = []
    in_thread(lambda flow: seen.append(flow.state["found"]))({"found": [1]}).kickoff()
    assert seen == [[1]]
    with pytest.raises(ConfigError, match=r"state\.found was changed outside the steps"):
        in_thread(lambda flow: flow.state["found"].append(2))({"found": []}).kickoff()
