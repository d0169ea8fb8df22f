"""With Core slow, down or stalled, a run finishes as usual and the loss is reported."""

import asyncio
import gc
import logging
import threading
import traceback
import tracemalloc

import pytest

from crewai_py import ConfigError, Flow
from crewai_py.flow import start
from crewai_py.integrations.loopgrid import LoopGridError
from tests.loopgrid.core import KEY
from tests.loopgrid.shop import ALLOWED, ONE_RUN, bridge_to, decide, observe, refund_tool, shop
from tests.project.programs import python
from tests.support.server import CLOSE, STALL, Response, refusing_url, serve


@pytest.fixture(params=["down", "stalled"])
def dead_url(request):
    with refusing_url() as refusing, serve(STALL, read_body=False) as stalled:
        yield refusing if request.param == "down" else stalled.url


def test_a_run_finishes_as_usual_and_every_lost_event_is_counted(dead_url, caplog):
    bridge = bridge_to(dead_url, timeout=0.02, max_queued=3)
    with bridge.decision_context("d"):
        result = shop().kickoff()
    assert (result.raw, result.warnings, bridge.flush()) == ("Done.", [], False)
    with pytest.raises(LoopGridError, match=r"waiting.*: 3\..*lost: 1\. The queue was full"):
        bridge.assert_healthy()
    bridge.shutdown()
    with pytest.raises(LoopGridError, match="lost: 4"):
        bridge.assert_healthy()
    assert "LoopGrid events were not delivered (4 so far)" in caplog.text


def test_runs_end_while_core_still_holds_the_first_request(core):
    bridge, release = bridge_to(core.url, timeout=600), threading.Event()
    id = decide(bridge)
    core.fault = lambda request: release.wait(600) and None

    class Refunds(Flow):
        @start()
        def pay(self):
            with bridge.decision_context(id):
                shop().kickoff()

    async def in_a_coroutine():
        with bridge.decision_context(id):
            await shop().kickoff_async()

    Refunds().kickoff()
    asyncio.run(in_a_coroutine())
    assert core.types(id) == []
    release.set()
    bridge.assert_healthy()
    assert core.types(id) == ONE_RUN * 2


@pytest.mark.slow
def test_memory_stays_bounded_however_much_is_captured():
    with refusing_url() as url:
        bridge = bridge_to(url, timeout=0.02, capture_content=True)
        tracemalloc.start()
        try:
            with bridge.decision_context("d"):
                for _ in range(100):
                    shop(refund_tool(lambda order: "x" * 1_000_000)).kickoff()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            bridge.shutdown()
    assert 30_000_000 < held < 50_000_000  # Of 100 MB, the queue takes 32 MiB.
    with pytest.raises(LoopGridError, match="lost: 400"):
        bridge.assert_healthy()


@pytest.mark.parametrize(
    "fault",
    [
        "stored, with no reply",
        pytest.param(Response(429, headers={"Retry-After": "0"}), id="429", marks=pytest.mark.slow),
        pytest.param(Response(500), id="500", marks=pytest.mark.slow),
    ],
)
def test_a_passing_fault_is_retried_and_nothing_is_lost_doubled_or_reordered(core, bridge, fault):
    def fail_some(request):
        if len(core.requests) in (1, 5):  # The decision, and then tool_requested.
            return fault if isinstance(fault, Response) else core.answer(request) and CLOSE
        return None

    core.fault = fail_some
    id = observe(bridge, shop().kickoff, ALLOWED)
    assert (list(core.decisions), core.types(id)) == ([id], ["policy_evaluated", *ONE_RUN])
    assert len(core.requests) == 8


def test_a_statement_raises_within_the_timeout(dead_url):
    with pytest.raises(LoopGridError, match="did not take the decision") as raised:
        decide(bridge_to(dead_url, timeout=0.02))
    assert raised.value.status is None


def test_a_long_retry_after_is_not_waited_for(core, bridge):
    core.fault = lambda request: Response(429, headers={"Retry-After": "3600"})
    with pytest.raises(LoopGridError, match="429"):
        decide(bridge)
    assert len(core.requests) == 1


def test_a_page_from_some_other_server_is_not_taken_for_a_receipt(core, bridge):
    core.fault = lambda request: Response(body="<h1>Sign in</h1>")
    with bridge.decision_context("d"):
        shop().kickoff()
    with pytest.raises(LoopGridError, match=r"lost: 4.*Check base_url="):
        bridge.assert_healthy()


def test_the_key_is_in_no_log_error_or_repr_even_when_core_echoes_it(core, caplog):
    caplog.set_level(logging.DEBUG)
    wrong = f"{KEY}_old"
    bridge = bridge_to(core.url, api_key=wrong)
    with bridge.decision_context("d"):
        shop().kickoff()
    shown = [repr(bridge), repr(vars(bridge))]
    for fail in (
        bridge.assert_healthy,
        lambda: decide(bridge),
        lambda: bridge_to(core.url, api_key=f"{wrong}\nx"),
        lambda: bridge_to(core.url, api_key=wrong.encode()),
    ):
        with pytest.raises((LoopGridError, ConfigError), match=r"api_key=|Key header") as raised:
            fail()
        shown += traceback.format_exception(raised.value)
    assert "401" in caplog.text
    assert KEY not in "".join([*shown, caplog.text])


SCRIPT = """
import asyncio, sys
from tests.loopgrid.shop import bridge_to, shop

async def main():
    with bridge_to(sys.argv[1]).decision_context("dec_1"):
        print(await shop().kickoff_async())

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_script_that_never_flushes_delivers_as_it_exits(core, bridge, tmp_path):
    id = decide(bridge)
    done = python("-c", SCRIPT, core.url, cwd=tmp_path)
    assert (done.stdout, done.stderr, core.types(id)) == ("Done.\n", "", ONE_RUN)


@pytest.mark.slow
def test_a_stalled_core_does_not_keep_a_script_from_exiting(tmp_path):
    with serve(STALL) as server:
        done = python("-c", SCRIPT, server.url, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert "not delivered (4 so far)" in done.stderr
