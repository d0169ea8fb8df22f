"""A Chat Completions server for the benchmark. It prints its port, and ends with its stdin.

The first part of a request's path is how many milliseconds each reply takes.
"""

import asyncio
import json
import re
import sys

USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}
ABOUT = {"id": "chatcmpl-1", "created": 1, "model": "x"}


def message_for(request):
    """A call of `add` on the two numbers that were asked about, or else the answer."""
    results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    if results:
        return {"content": f"The sum is {results[-1]}."}
    asked = re.search(r"Add (\d+) and (\d+)", json.dumps(request["messages"]))
    if not request.get("tools"):
        return {"content": f"The sum is {int(asked[1]) + int(asked[2])}."}
    function = {"name": "add", "arguments": f'{{"a": {asked[1]}, "b": {asked[2]}}}'}
    return {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}


def whole(request):
    message = {"role": "assistant", **message_for(request)}
    finish = "tool_calls" if "tool_calls" in message else "stop"
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    reply = {**ABOUT, "object": "chat.completion", "choices": choices, "usage": USAGE}
    text = json.dumps(reply)
    return f"content-type: application/json\r\ncontent-length: {len(text)}\r\n\r\n{text}"


def chunk(text):
    return f"{len(text):x}\r\n{text}\r\n"


def streamed(request):
    """Each token is an HTTP chunk of its own, as real servers send them."""

    def frame(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        event = {**ABOUT, "object": "chat.completion.chunk", "choices": choices}
        return chunk(f"data: {json.dumps(event)}\n\n")

    words = int(re.search(r"Say (\d+) words", json.dumps(request["messages"]))[1])
    frames = frame({"content": "word "}) * words + frame({}, "stop")
    head = "content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return head + frames + chunk("data: [DONE]\n\n") + chunk("")


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.unread = transport, b""

    def data_received(self, data):
        self.unread += data
        head, blank, body = self.unread.partition(b"\r\n\r\n")
        if not blank or len(body) < int(re.search(rb"(?i)content-length: *(\d+)", head)[1]):
            return
        self.unread, request = b"", json.loads(body)
        reply = "HTTP/1.1 200 OK\r\n" + (streamed if request.get("stream") else whole)(request)
        delay = int(head.split(b"/")[1]) / 1000
        asyncio.get_running_loop().call_later(delay, self.transport.write, reply.encode())


async def main():
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
