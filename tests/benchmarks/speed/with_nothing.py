"""The floor: the same two requests on kept-alive asyncio streams, and the tool in a thread."""

import asyncio
import json

NUMBER = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}


def add(a, b):
    return a + b


def job(url):
    _, _, place, path = url.split("/", 3)
    idle = []

    async def post(messages):
        reader, writer = idle.pop() if idle else await asyncio.open_connection(*place.split(":"))
        tools = [{"type": "function", "function": ADD}]
        body = json.dumps({"model": "x", "messages": messages, "tools": tools}).encode()
        head = (
            f"POST /{path}/chat/completions HTTP/1.1\r\nhost: {place}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.lower().split(b"content-length:")[1].split()[0])
        reply = json.loads(await reader.readexactly(length))
        idle.append((reader, writer))
        return reply["choices"][0]["message"]

    async def run(a, b):
        messages = [
            {"role": "system", "content": "You are Clerk. Your goal: Do sums"},
            {"role": "user", "content": f"Add {a} and {b}."},
        ]
        messages.append(await post(messages))
        call = messages[-1]["tool_calls"][0]
        result = await asyncio.to_thread(add, **json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
        return (await post(messages))["content"]

    return run
