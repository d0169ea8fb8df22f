"""More requests than open files. Each client is a child process, with a limit of its own."""

import os
import textwrap
import time

import pytest

from tests.net.test_connections import run_script
from tests.support.server import STALL, Response, refusing_url, serve

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no limit on open sockets")

PRELUDE = """
import asyncio, contextlib, os, resource, sys, threading
from crewai_py.net import NetError, request

URL = sys.argv[1]
PLACES = 30  # Of one loop, under a limit of 64.

def limit(files):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))

def open_files(count):
    for each in [open(os.devnull) for _ in range(count)]:
        each.close()

async def get(path="/", url=URL, **options):
    async with request("GET", url + path, **options) as response:
        await response.read()

async def burst(count, path="/", **options):
    await asyncio.gather(*(get(path, **options) for _ in range(count)))

async def hold(count, **options):
    '''Tasks that each have a connection until they are cancelled.'''
    arrived = asyncio.Semaphore(0)
    async def one():
        async with request("GET", URL + "/stall", **options):
            arrived.release()
            await asyncio.Event().wait()
    tasks = [asyncio.create_task(one()) for _ in range(count)]
    for _ in tasks:
        await arrived.acquire()
    return tasks

async def end(tasks):
    for each in tasks:
        each.cancel()
    await asyncio.wait(tasks)

limit(64)
"""


def answer(request):
    if request.path == "/stall":
        return Response(chunks=[b"a", STALL])
    if request.path == "/slow":
        time.sleep(0.03)
    return Response(body="a")


def run_main(body, *arguments):
    main = textwrap.indent(textwrap.dedent(body), "    ")
    script = f"{PRELUDE}\nasync def main():{main}\nasyncio.run(asyncio.wait_for(main(), 20))"
    done = run_script(script, *arguments)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def server():
    with serve(answer) as server:
        yield server


@pytest.mark.slow
def test_a_burst_of_runs_shares_half_of_the_files_and_their_tools_have_the_rest():
    script = """
        from crewai_py import Agent
        from crewai_py.llm import LLM
        agent = Agent("Clerk", llm=LLM("openai/fake", base_url=URL, api_key="k", max_retries=0))
        async def run():
            await agent.kickoff_async("Go.")
            open_files(20)
        await asyncio.gather(*(run() for _ in range(100)))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 64
    """
    reply = {"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]}
    with serve(Response(json=reply)) as server:
        run_main(script, server.url)
    assert (len(server.requests), server.connections) == (100, 30)


@pytest.mark.slow
@pytest.mark.parametrize("nested_in", ["nothing", "a plain function", "an async function"])
def test_more_threads_than_files_can_kick_off_at_once(nested_in):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from crewai_py import Agent, Crew, Task
        from crewai_py.llm import LLM
        agent = Agent("Clerk", llm=LLM("openai/fake", base_url=URL, api_key="k", max_retries=0))
        def plain(output):
            return agent.kickoff("Check.").raw == "Done."
        async def blocking(output):
            return plain(output)
        check = {"a plain function": plain, "an async function": blocking}.get(sys.argv[2])
        crew = Crew([agent], [Task("Go.", guardrails=[check] if check else [])])
        limit(128)
        together = threading.Barrier(200)
        def run(_):
            together.wait()
            return crew.kickoff().raw
        with ThreadPoolExecutor(200) as pool:
            assert set(pool.map(run, range(200))) == {"Done."}
    """

    def slowly(request):
        time.sleep(0.05)
        reply = {"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]}
        return Response(json=reply)

    with serve(slowly) as server:
        run_main(script, server.url, nested_in)
    assert len(server.requests) == (200 if nested_in == "nothing" else 400)


@pytest.mark.slow
def test_waiters_go_in_order_and_their_wait_counts_towards_no_timeout(server):
    script = """
        held = await hold(PLACES)
        limits = {"timeout": 0.4, "connect_timeout": 0.4}
        waiters = asyncio.gather(*(get(f"/{n}", **limits) for n in range(9)))
        await asyncio.sleep(0.45)
        assert not waiters.done()
        await end(held[:1])
        await get("/9")
        await waiters
    """
    run_main(script, server.url)
    assert [each.path for each in server.requests[30:]] == [f"/{n}" for n in range(10)]


@pytest.mark.slow
def test_a_raised_limit_is_used(server):
    run_main("\nheld = await hold(PLACES)\nlimit(128)\nawait hold(PLACES)", server.url)
    assert server.connections == 60


@pytest.mark.slow
def test_no_place_is_lost_to_a_cancel_a_failed_dial_or_a_reader_that_never_returns(server):
    script = """
        held = await hold(PLACES - 1)
        for turns in range(10):  # One of these cancels the waiter just as its turn comes.
            [last] = await hold(1)
            waiter = asyncio.create_task(get("/stall"))
            await asyncio.sleep(0)
            last.cancel()
            for _ in range(turns):
                await asyncio.sleep(0)
            await end([waiter, last])
        for _ in range(3):
            with contextlib.suppress(NetError):
                await get(url=sys.argv[2])
        expiring = await hold(1, timeout=0.2)
        await hold(1)
    """
    with refusing_url() as url:
        assert not run_main(script, server.url, url).stderr


@pytest.mark.slow
def test_idle_connections_give_way_to_another_server_and_to_another_loop(server):
    script = """
        async def fill():
            held = await hold(PLACES - 1, once=True)
            open_files(15)
            await end(held)
        await burst(PLACES, url=sys.argv[2])
        await fill()
        await burst(PLACES)
        await asyncio.to_thread(asyncio.run, fill())
    """
    with serve(answer) as other:
        run_main(script, server.url, other.url)
    assert other.connections == 30


@pytest.mark.slow
def test_the_loops_of_many_threads_share_the_limit(server):
    script = """
        threads = [asyncio.to_thread(asyncio.run, burst(30, "/slow")) for _ in range(4)]
        await asyncio.gather(*threads)
    """
    run_main(script, server.url)
    assert len(server.requests) == 120


@pytest.mark.slow
def test_a_request_made_while_reading_a_reply_does_not_wait_for_that_reply(server):
    script = """
        async def nested(depth):
            async with request("GET", URL + "/stall"):
                await (nested(depth - 1) if depth else get())
        await asyncio.gather(*(nested(1) for _ in range(70)))
    """
    run_main(script, server.url)
    assert len(server.requests) == 210


@pytest.mark.slow
def test_endless_streams_leave_room_for_the_requests_that_they_wait_for(server):
    script = """
        held = await hold(PLACES, timeout=None)
        await burst(40)
        async with request("POST", URL, timeout=None):
            open_files(15)
    """
    run_main(script, server.url)
    assert len(server.requests) == 71


@pytest.mark.slow
def test_a_blocked_loop_that_has_every_place_does_not_stop_the_call_that_blocks_it(server):
    script = """
        held = await hold(PLACES)
        waiter = asyncio.create_task(get())
        await asyncio.sleep(0)
        thread = threading.Thread(target=asyncio.run, args=[burst(40)], daemon=True)
        thread.start()
        thread.join(10)
    """
    run_main(script, server.url)
    assert len(server.requests) == 70


@pytest.mark.slow
def test_a_closed_loop_and_a_forked_parent_hold_no_places(server):
    script = """
        def abandon():
            loop = asyncio.new_event_loop()
            held = loop.run_until_complete(hold(20))
            held += [loop.create_task(get("/stall")) for _ in range(20)]
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()
            return held
        abandoned = await asyncio.to_thread(abandon)
        limit(100)
        held = await hold(48)
        waiter = asyncio.create_task(get())
        await asyncio.sleep(0)
        if not os.fork():
            os.closerange(3, 100)
            try:
                asyncio.run(asyncio.wait_for(hold(48), 10))
                print("child", flush=True)
            finally:
                os._exit(0)
        os.wait()
    """
    assert run_main(script, server.url).stdout == "child\n"


def test_when_other_code_has_taken_every_file_the_error_says_so(server):
    script = """
        await get(once=True)
        await asyncio.sleep(0)
        with contextlib.ExitStack() as files:
            with contextlib.suppress(OSError):
                while True:
                    files.enter_context(open(os.devnull))
            try:
                await get()
            except NetError as error:
                print(error)
    """
    assert "Raise `ulimit -n`" in run_main(script, server.url).stdout


@pytest.mark.slow
def test_the_reader_of_a_run_can_make_a_request_while_the_run_waits_for_it():
    script = """
        from crewai_py import Agent
        from crewai_py.llm import LLM
        agent = Agent("Clerk", llm=LLM("openai/fake", base_url=URL, api_key="k"))
        async def read():
            async with agent.kickoff_stream("Go.") as events:
                async for event in events:
                    if "word" in (event.text or ""):
                        return await get()
        await asyncio.gather(*(read() for _ in range(40)))
    """
    words = b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n' * 600
    reply = Response(body=words, headers={"content-type": "text/event-stream"})
    with serve(reply) as server:
        run_main(script, server.url)
    assert len(server.requests) == 80
