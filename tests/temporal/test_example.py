"""examples/temporal.py on the real development server and a real Postgres. The bank is a fake."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crewai_py.journal import PostgresJournal
from tests.support import databases
from tests.support.peers import _installed, bare_environment, free_port, listening
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop
LEASE = 4


class Bank(ThreadingHTTPServer):
    """It pays as often as it is asked. `on_payment` runs while the worker waits for the reply."""

    request_queue_size = 128

    class Teller(BaseHTTPRequestHandler):
        def do_POST(self):
            payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with self.server.lock:
                self.server.paid.append(payment["order"])
                self.server.on_payment(payment)
            self.do_GET()

        def do_GET(self):
            with contextlib.suppress(OSError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(self.server.paid).encode())

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Teller)
        self.paid, self.lock, self.on_payment = [], threading.Lock(), lambda payment: None
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Deployment:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.workers = stack, folder, {}
        self.python = _installed("temporal/bin/python")
        port = free_port()
        server = [_installed("temporal-cli/bin/temporal"), "server", "start-dev", "--headless"]
        server += ["--ip", "127.0.0.1", "--port", port]
        stack.enter_context(listening(server, port, HOME=str(folder)))
        self.postgres = databases.postgres()
        database = self.postgres.database()
        self.journal = stack.enter_context(PostgresJournal(database.connect))
        self.bank = stack.enter_context(Bank())
        stack.callback(self.bank.shutdown)
        self.env = bare_environment(
            PYTHONPATH=os.pathsep.join([str(ROOT), databases.drivers_folder()]),
            TEMPORAL_ADDRESS=f"127.0.0.1:{port}",
            DATABASE_URL=database.url,
            BANK_URL=f"http://127.0.0.1:{self.bank.server_port}",
            LEASE=str(LEASE),
        )
        until(lambda: "not found for ID" in self.run("examples.temporal", "show", "none").stderr)

    def add_worker(self, **settings):
        log = self.folder / f"worker-{len(self.workers)}.log"
        command = [self.python, "-m", "examples.temporal", "worker"]
        with log.open("w") as output:
            worker = subprocess.Popen(
                command, env=self.env | settings, stdout=output, stderr=output
            )
        self.stack.enter_context(worker)
        self.stack.callback(worker.kill)
        self.workers[worker.pid], worker.log = worker, log

    def run(self, module, *arguments):
        command = [self.python, "-m", module, *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=400)

    def example(self, *arguments):
        done = self.run("examples.temporal", *arguments)
        return (done.stdout or done.stderr).strip()

    def wait_for(self, order, shown):
        until(lambda: self.example("show", order).startswith(shown))


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Deployment(stack, tmp_path)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_approvals_are_signals_and_a_bad_one_is_ignored(site):
    site.add_worker()
    for order, amount in [("small", "20"), ("large", "250"), ("huge", "9000")]:
        assert site.example("start", order, amount) == ""
    assert "already started" in site.example("start", "large", "250")
    site.wait_for("large", "approval: refund(")
    [request] = next(r for r in site.journal.runs() if r.run_id == "refund-large").pending
    misfit = {"pending_id": request.id, "arguments": {"amount": "all"}}
    bad = map(
        json.dumps,
        [{"pending_id": "unknown"}, {"yes": 1}, {"pending_id": "x", "owner": "x"}, "yes", misfit],
    )
    assert site.run("tests.temporal.person", "signal", "refund-large", *bad).returncode == 0
    assert site.example("paid", "large") == "Decided: 0."
    for order, verdict, answer in [("large", "approve", "Refunded"), ("huge", "deny", "Not")]:
        until(lambda: site.example(verdict, order) == "Decided: 1.")  # noqa: B023
        site.wait_for(order, answer)
    site.wait_for("small", "Refunded")
    assert sorted(site.bank.paid) == ["large", "small"]


def test_a_workflow_outlasts_a_misconfigured_worker(site):
    site.add_worker(MODEL="openai/with-no-key")
    site.example("start", "small", "20")
    site.wait_for("small", "Held up: ")
    for worker in site.workers.values():
        worker.kill()
    site.add_worker()
    site.wait_for("small", "Refunded")
    assert site.bank.paid == ["small"]


def test_a_killed_worker_and_a_restarted_database_lose_no_run_and_repeat_no_payment(site):
    orders = {f"o{n}": 250 if n % 10 == 0 else 20 for n in range(100)}
    interrupted = []

    def disrupt(payment):
        if len(site.bank.paid) == 30:
            interrupted.append(payment["order"])
            site.workers[payment["worker"]].kill()
        elif len(site.bank.paid) == 60:
            site.postgres.stop()
            restart.start()

    restart = threading.Timer(LEASE / 2, site.postgres.start)
    site.bank.on_payment = disrupt
    for _ in range(3):
        site.add_worker()
    done = site.run("tests.temporal.person", "follow", json.dumps(orders))
    assert done.returncode == 0, done.stderr
    restart.join()
    ended = json.loads(done.stdout)
    assert {order: each["answer"] for order, each in ended.items()} == dict.fromkeys(
        orders, "Refunded."
    )
    assert sorted(site.bank.paid) == sorted(orders)
    assert "in_doubt" in ended[interrupted[0]]["asked"]
    for order, amount in orders.items():
        assert ended[order]["asked"].count("approval") == (amount > 100)
        site.journal.verify(f"refund-{order}")
    assert [run.status for run in site.journal.runs(limit=200)] == ["completed"] * 100


def test_a_worker_frozen_past_its_lease_commits_nothing_more(site):
    site.add_worker(RUNS_AT_ONCE="1")  # Or it could be handed the retry too, and claim anew.
    [sleeper] = site.workers.values()
    site.bank.on_payment = lambda payment: sleeper.send_signal(signal.SIGSTOP)
    site.example("start", "A7", "20")
    until(lambda: site.bank.paid)
    site.add_worker()
    # Not by a query, which could go to the frozen worker and wait for half a minute.
    until(lambda: site.journal.run("refund-A7").status == "paused")
    assert [each.kind for each in site.journal.run("refund-A7").pending] == ["in_doubt"]
    head = site.journal.verify("refund-A7")
    sleeper.send_signal(signal.SIGCONT)  # It now has the bank's answer, and tries to record it.
    until(lambda: "Completing activity as" in sleeper.log.read_text())
    sleeper.send_signal(signal.SIGINT)
    sleeper.wait(120)
    assert site.journal.verify("refund-A7") == head
    until(lambda: site.example("paid", "A7") == "Decided: 1.")
    site.wait_for("A7", "Refunded.")
    assert site.bank.paid == ["A7"]
