"""A client, a few crews, and the hosts that the app is tested under."""

import asyncio
import base64
import contextlib
import hmac
import http.client
import importlib
import json
import socket
import sys
import threading
import time
from dataclasses import dataclass

from crewai_py import Agent, Crew, Flow, Task, journal, tool
from crewai_py.flow import start
from crewai_py.testing import MockLLM, ToolCall
from tests.support import databases
from tests.support.peers import _installed

TOKENS = {"token-of-ann": "ann", "token-of-bob": "bob"}
REVIEWERS = {"token-of-rex": "rex", "token-of-sue": "sue"}
FLAT = {"agent_role": "Clerk", "task_description": "Count the lamps."}
PATIENCE = 90


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Client:
    url: str
    token: str | None = "token-of-ann"

    @property
    def bob(self):
        return Client(self.url, "token-of-bob")

    @property
    def rex(self):
        return Client(self.url, "token-of-rex")

    @property
    def sue(self):
        return Client(self.url, "token-of-sue")

    @property
    def address(self):
        host, port = self.url.removeprefix("http://").split(":")
        return host, int(port)

    @contextlib.contextmanager
    def open(self, method, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path if path[0] == "/" else f"/api/v1/{path}", data, headers)
            with connection.getresponse() as response:
                yield response

    def call(self, method, path, body=None, **headers):
        with self.open(method, path, body, **headers) as response:
            return Answer(response.status, response.headers, response.read())

    def get(self, path, **headers):
        return self.call("GET", path, **headers)

    def post(self, path, body=None, **headers):
        return self.call("POST", path, body, **headers)

    def kickoff(self, body=FLAT, crew=None, **headers):
        answer = self.post(f"crews/{crew}/kickoff" if crew else "crews/kickoff", body, **headers)
        assert answer.status == 202, answer.body
        return answer.json["session_id"]

    def until(self, id, *statuses):
        """The session, once it has one of `statuses`; by default, once it is not running."""

        def look():
            session = self.get(f"sessions/{id}").json
            reached = session["status"] in statuses if statuses else session["status"] != "running"
            return reached and session

        return until(look)

    def frames(self, id, **headers):
        with self.open("GET", f"stream/{id}", **headers) as response:
            assert response.status == 200
            return list(frames_in(response))

    def decide(self, id, **decision):
        """By the tenant if it may, and otherwise by a reviewer."""
        session = self.until(id, "paused")
        (pending,) = session["pending"]
        if pending["can_decide"]:
            return self.post(f"sessions/{id}/approvals/{pending['id']}", decision)
        return self.rex.post(self.rex.place_of(session), decision)

    def place_of(self, session):
        """Where this reviewer decides on the first request of a tenant's session."""
        reviews = self.get("reviews").json["reviews"]
        (review,) = (each for each in reviews if each["run_id"] == session["run_id"])
        return f"reviews/{review['id']}/approvals/{review['pending'][0]['id']}"


def frames_in(response):
    """Each with its `id`."""
    for line in response:
        name, _, value = line.decode().strip().partition(": ")
        if name == "id":
            id = value
        elif name == "data":
            yield json.loads(value) | {"id": id}


def until(condition):
    deadline, pause = time.monotonic() + PATIENCE, 0.002
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(pause := min(2 * pause, 0.1))
    return found


def jwt(claims, secret="a-jwt-secret", header=None):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    parts = [encoded(json.dumps(each).encode()) for each in (header or {"alg": "HS256"}, claims)]
    signature = hmac.digest(secret.encode(), ".".join(parts).encode(), "sha256")
    return ".".join([*parts, encoded(signature)])


def echo():
    return MockLLM(lambda request: f"Done: {request.messages[-1].content[:60]}", native_tools=True)


class Held(MockLLM):
    """A model that answers only once `go` is set."""

    def __init__(self):
        super().__init__(self._answer, native_tools=True)
        self.go, self.cancelled = threading.Event(), threading.Event()

    async def _answer(self, request):
        try:
            while not self.go.is_set():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return "Let go."


def refunds(paid, **options):
    @tool(requires_approval=True)
    def refund(order: str, amount: int) -> str:
        """Pay money back."""
        paid.append((order, amount))
        return f"Paid {amount}."

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"The tool said: {last.content}"
        return ToolCall("refund", {"order": last.content.split()[1].rstrip("."), "amount": 250})

    agent = Agent("Support", llm=MockLLM(reply, native_tools=True), tools=[refund])
    return Crew([agent], [Task("Refund {order}.", name="Refund")], **options)


@dataclass
class Guest:
    name: str = ""


class Booking(Flow[Guest]):
    """Books a table."""

    caller_inputs = ("name",)

    @start()
    def book(self):
        return {"name": self.state.name, "seats": self.ask("How many seats?", int)}


def new_place(kind, folder):
    """Where an empty journal of that kind can be kept."""
    if kind == "postgres":
        return databases.postgres().database().url
    return databases.redis().database() if kind == "redis" else f"{folder}/runs.db"


def journal_at(place, **on_a_server):
    if place.startswith("postgresql:"):
        return journal.PostgresJournal(databases.connector(place), **on_a_server)
    if place.startswith("redis:"):
        return journal.RedisJournal(place, **on_a_server)
    return journal.SQLiteJournal(place)


def uvicorn_folder():
    return _installed("uvicorn")


@contextlib.contextmanager
def under_uvicorn(app):
    if (folder := uvicorn_folder()) not in sys.path:
        sys.path.append(folder)
    uvicorn = importlib.import_module("uvicorn")
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
