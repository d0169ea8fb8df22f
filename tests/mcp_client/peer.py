"""A scripted MCP server, which shares no code with the library. As a program it speaks stdio.

Its one argument is a script in JSON:

    era        "modern" or "legacy"
    tools      definitions, besides those of `TOOLS`; each echoes its arguments
    page       how many tools go on a page
    results    by method, a fixed result
    probe      what a legacy one does with `server/discover`: an error code, "ignore" or "exit"
    start      the name of a mishap that befalls it before it reads anything
    log        a file for its process id and all that it receives
    stubborn   it outlives its input and ignores SIGTERM, and so does a child of its own
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

MODERN = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
ANYTHING = {"type": "object"}
TOOLS = [
    {
        "name": "add",
        "description": "Add two numbers.",
        "inputSchema": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
        "annotations": {"readOnlyHint": True},
    },
    *(
        {"name": name, "inputSchema": ANYTHING}
        for name in ("reply", "count", "wait", "pid", "environment", "ask", "misbehave")
    ),
]


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


class Refusal(Exception):
    pass


class Peer:
    """`say` sends a message ahead of the reply."""

    def __init__(self, era="modern", tools=(), page=100, results=None, probe=-32601, **_):
        self.era, self.page, self.probe = era, page, probe
        self.tools, self.results = [*TOOLS, *tools], results or {}

    def answer(self, request, say):
        try:
            outcome = {"result": self.result(request["method"], request.get("params", {}), say)}
        except Refusal as refusal:
            outcome = {"error": dict(zip(("code", "message", "data"), refusal.args, strict=False))}
        return {"jsonrpc": "2.0", "id": request["id"], **outcome}

    def result(self, method, params, say):
        if method in self.results:
            return self.results[method]
        if self.era == "modern" and params.get("_meta", {}).get(VERSION_KEY) != MODERN:
            raise Refusal(-32022, "Unsupported version", {"supported": [MODERN]})
        match self.era, method:
            case "modern", "server/discover":
                return {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}
            case "legacy", "server/discover":
                raise Refusal(self.probe, "What?")
            case "legacy", "initialize":
                return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            case "legacy", "ping":
                return {}
            case _, "tools/list":
                return self.listing(params.get("cursor"))
            case _, "tools/call":
                return self.call(params["name"], params["arguments"], params, say)
        raise Refusal(-32601, "Method not found")

    def listing(self, cursor):
        """The first cursor is the empty text, which is a cursor like any other."""
        start = 0 if cursor is None else (len(cursor) + 1) * self.page
        more = {"nextCursor": "x" * (start // self.page)} if self.tools[start + self.page :] else {}
        return {"tools": self.tools[start : start + self.page], **more}

    def call(self, name, arguments, params, say):
        match name, arguments:
            case "add", {"a": a, "b": b}:
                return text(a + b)
            case "reply", {"error": error}:
                raise Refusal(*error)
            case "reply", _:
                return arguments
            case "count", {"to": total}:
                token = params["_meta"]["progressToken"]
                for done in range(1, total + 1):
                    said = {"progress": done, "total": total, "message": f"at {done}"}
                    say(notice("notifications/progress", progressToken=token, **said))
                return text("counted")
            case "wait", _:
                time.sleep(arguments.get("seconds", 60))
                return text("waited")
            case "pid", _:
                return text(os.getpid())
            case "environment", _:
                return text(json.dumps(dict(os.environ))) | {"isError": "fail" in arguments}
            case "ask", _:
                return self.ask(arguments, params, say)
            case "misbehave", {"how": how}:
                MISHAPS[how]()
                return text("survived")
        return text(json.dumps(arguments))

    def ask(self, arguments, params, say):
        if self.era == "legacy":
            say(notice(arguments["method"]) | {"id": "theirs"})
            return text("asked")
        if "requestState" in params and "again" not in arguments:
            return text(json.dumps([params["requestState"], params["inputResponses"]]))
        questions = {"q": {"method": arguments["method"], "params": {}}}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": "s1"}


def notice(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


_writing = threading.Lock()


def write(data):
    with _writing:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def say(message):
    write(json.dumps(message).encode() + b"\r\n")


def die():
    print(f"Traceback: no luck with {os.environ.get('API_KEY')}", file=sys.stderr, flush=True)
    os._exit(3)


def freeze():
    _writing.acquire()
    time.sleep(60)


def flood(data, stream=1):
    while True:
        os.write(stream, data)


MISHAPS = {
    "die": die,
    "hang": freeze,
    "slow": lambda: time.sleep(1.2),
    "chatter": lambda: write(b"Starting up...\n\xff\xfe\n[1, 2]\n\nLoading... "),
    "junk": lambda: (write(b"Usage: serve [options]\n"), freeze()),
    "close": lambda: (os.close(1), freeze()),
    "flood of junk": lambda: flood(b"y\n" * 1000),
    "endless line": lambda: flood(b"x" * 2**16),
    "flood of logs": lambda: flood(b"warning: look out\n" * 1000, stream=2),
    "flood of notices": lambda: flood((json.dumps(notice("notifications/x")) + "\n").encode() * 99),
    "flood of pings": lambda: flood((json.dumps(notice("ping") | {"id": 1}) + "\n").encode() * 99),
}
STUBBORN_CHILD = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(60)"


def main(script):
    def note(entry):
        with open(script["log"], "a", encoding="utf-8") as log:  # noqa: PTH123
            log.write(json.dumps(entry) + "\n")

    if script.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen([sys.executable, "-c", STUBBORN_CHILD])
        note({"pid": child.pid, "helper": True})
    note({"pid": os.getpid()})
    MISHAPS.get(script.get("start"), lambda: None)()
    peer = Peer(**script)
    for line in sys.stdin.buffer:
        note(message := json.loads(line))
        if message.get("method") == "server/discover" and peer.probe in ("ignore", "exit"):
            if peer.probe == "exit":
                die()
        elif "id" in message and "method" in message:
            threading.Thread(target=lambda m=message: say(peer.answer(m, say)), daemon=True).start()
    time.sleep(60 if script.get("stubborn") else 0)
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
