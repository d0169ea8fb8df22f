"""What a server costs: python3 -m tests.benchmarks.server [sqlite|postgres|redis [RUNS [STREAMS]]]

The server is a process of its own, under our host, with a model that answers at once. Its
resident memory is read with `ps`.
"""

import asyncio
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from crewai_py import net
from crewai_py.llm import BaseLLM, Reply
from crewai_py.server import create_app
from tests.server.support import FLAT, journal_at, new_place, refunds
from tests.support.peers import free_port, listening
from tests.support.shared import ROOT

CLIENTS = 8


class Instant(BaseLLM):
    """Unlike `MockLLM`, it keeps no requests."""

    async def complete(self, request):
        return Reply("Seven lamps.")


def serve(place, port):
    app = create_app(
        journal_at(place),
        ["t"],
        {"refund": refunds([])},
        Instant(),
        defined_crews=True,
        requests_per_minute=None,
    )
    app.serve(port=int(port))


class Bench:
    def __init__(self, port, pid):
        self.url, self.pid = f"http://127.0.0.1:{port}/api/v1", pid

    def megabytes(self):
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)])) / 1024

    def open(self, path, body=None, key=""):
        headers = {"authorization": "Bearer t", "idempotency-key": key}
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        return net.request(method, f"{self.url}/{path}", headers=headers, body=data)

    async def call(self, path, body=None, key=""):
        async with self.open(path, body, key) as response:
            assert response.status < 300, await response.read()
            return await response.read()

    async def runs(self, count):
        """Each has an idempotency key, and its stream is read to the end."""

        async def client(numbers):
            for number in numbers:
                id = json.loads(await self.call("crews/kickoff", FLAT, str(number)))["session_id"]
                assert b"crew.kickoff.completed" in await self.call(f"stream/{id}")

        start, step = time.perf_counter(), count // 5
        for done in range(step, count + 1, step):
            numbers = iter(range(done - step, done))
            await asyncio.gather(*(client(numbers) for _ in range(CLIENTS)))
            print(f"After {done:,} runs: {self.megabytes():.1f} MB")
        print(f"{count / (time.perf_counter() - start):.0f} runs a second")

    async def reads(self, label):
        """A page has 50 sessions."""
        id = json.loads(await self.call("sessions"))["sessions"][0]["session_id"]
        for name, path in [("a session", f"sessions/{id}"), ("a page", "sessions")]:
            waits = []
            for _ in range(100):
                start = time.perf_counter()
                await self.call(path)
                waits.append(time.perf_counter() - start)
                await asyncio.sleep(0.1)
            report(f"Reading {name}, {label}", waits)

    async def streams(self, count):
        """Each is on a paused run of its own, which is then cancelled."""
        for number in range(count):
            body = {"session_id": f"s{number}", "inputs": {"order": "A7"}}
            await self.call("crews/refund/kickoff", body)
            while b"paused" not in await self.call(f"sessions/s{number}"):
                await asyncio.sleep(0.002)
        before = self.megabytes()
        async with contextlib.AsyncExitStack() as stack:
            held = [
                await stack.enter_async_context(self.open(f"stream/s{n}")) for n in range(count)
            ]
            await self.reads("with the streams open")  # It lasts past a keep-alive.
            print(
                f"{count:,} open streams: {(self.megabytes() - before) * 1024 / count:.0f} KB each"
            )
            waits = []
            for number, stream in enumerate(held):
                start = time.perf_counter()
                await self.call(f"sessions/s{number}/cancel", {})
                assert b"cancelled" in await stream.read()
                waits.append(time.perf_counter() - start)
        report("From a cancel to its stream's end", waits)


def report(what, waits):
    cuts = statistics.quantiles([1000 * each for each in waits], n=20)
    print(f"{what}: {cuts[9]:.0f} ms (median), {cuts[18]:.0f} ms (95th percentile)")


def main(kind="sqlite", runs=10_000, streams=1000):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        command = [sys.executable, "-m", __spec__.name, "serve", new_place(kind, folder), port]
        peers = os.environ.get("CREWAI_PY_PEERS", "")
        with listening(command, port, PYTHONPATH=str(ROOT), CREWAI_PY_PEERS=peers) as process:
            bench = Bench(port, process.pid)
            asyncio.run(bench.runs(int(runs)))
            asyncio.run(bench.reads("when idle"))
            asyncio.run(bench.streams(int(streams)))


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main(*sys.argv[1:])
