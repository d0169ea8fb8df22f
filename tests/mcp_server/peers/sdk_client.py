"""Uses the shop with the official SDK: `sdk_client.py old | auto | legacy (URL | COMMAND...)`.

It prints what it saw, as JSON.
"""

import asyncio
import contextlib
import json
import os
import sys

import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

mode, *target = sys.argv[1:]
seen = {"forms": [], "progress": []}


async def fill(context, form):
    seen["forms"].append(form.message)
    content = {"answer": 2} if form.message == "How many?" else {"approve": True}
    return mcp.types.ElicitResult(action="accept", content=content)


async def note(progress, total, message):
    seen["progress"].append([progress, total])


async def connect(stack):
    if target[0].startswith("http"):
        httpx = __import__("httpx" if mode == "old" else "httpx2")
        http = httpx.AsyncClient(headers={"Authorization": "Bearer secret"}, timeout=30)
        await stack.enter_async_context(http)
        transport = streamable_http_client(target[0], http_client=http)
    else:
        child = mcp.StdioServerParameters(command=target[0], args=target[1:], env=dict(os.environ))
        transport = stdio_client(child)
    if mode != "old":
        client = mcp.Client(transport, mode=mode, elicitation_callback=fill)
        await stack.enter_async_context(client)
        seen["version"] = client.protocol_version
        return client
    read, write, *_ = await stack.enter_async_context(transport)
    session = mcp.ClientSession(read, write, elicitation_callback=fill)
    await stack.enter_async_context(session)
    seen["version"] = (await session.initialize()).protocolVersion
    return session


async def give_up_on_a_call(client):
    if mode == "old":  # This generation tells the server nothing by itself.
        notice = mcp.types.CancelledNotification(params={"requestId": client._request_id})
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.call_tool("wait", {}), 1)
    if mode == "old":
        await client.send_notification(mcp.types.ClientNotification(notice))
    await asyncio.sleep(0.5)


async def main():
    async with contextlib.AsyncExitStack() as stack:
        client = await connect(stack)

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments, progress_callback=note)
            return result.model_dump(mode="json", by_alias=True, exclude_none=True)

        seen["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        seen["stock"] = await call("stock", product="lämp")
        seen["missing"] = await call("stock", product="sofa")
        seen["photo"] = await call("photo")
        seen["review"] = await call("review", product="lamp")
        seen["review progress"] = seen["progress"][-1]
        seen["refund"] = await call("refund", amount=5)
        seen["order"] = await call("order")
        await give_up_on_a_call(client)
        seen["history"] = await call("history")
    print(json.dumps(seen))


asyncio.run(main())
