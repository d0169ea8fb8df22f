"""The official SDK's client, of either generation, orders lamps: sdk_client.py URL stream|block."""

import asyncio
import json
import sys
import uuid

import httpx
from a2a import client as clients
from a2a import types

IS_NEW = not hasattr(types, "TextPart")
URL, STREAMS = sys.argv[1], sys.argv[2] == "stream"

if IS_NEW:
    from google.protobuf.json_format import MessageToDict as as_json
else:

    def as_json(value):
        return value.model_dump(mode="json")


async def send(client, words, task=None):
    """The task as the SDK last heard of it, and then as it fetches it."""
    fields = {"message_id": uuid.uuid4().hex}
    fields |= {"task_id": task.id, "context_id": task.context_id} if task else {}
    if IS_NEW:
        message = types.Message(role="ROLE_USER", parts=[types.Part(text=words)], **fields)
        request = types.SendMessageRequest(message=message)
        first, *_ = [event async for event in client.send_message(request)]
        return await client.get_task(types.GetTaskRequest(id=first.task.id))
    message = types.Message(role="user", parts=[types.TextPart(text=words)], **fields)
    *_, (heard, _) = [event async for event in client.send_message(message)]
    task = await client.get_task(types.TaskQueryParams(id=heard.id))
    assert (heard.status.state, heard.artifacts) == (task.status.state, task.artifacts)
    return task


async def main():
    async with httpx.AsyncClient(headers={"authorization": "Bearer t"}, trust_env=False) as http:
        config = clients.ClientConfig(httpx_client=http, streaming=STREAMS)
        card = await clients.A2ACardResolver(http, URL).get_agent_card()
        client = clients.ClientFactory(config).create(card)
        asked = await send(client, "lamps")
        done = await send(client, "5", asked)
        of_task = types.CancelTaskRequest if IS_NEW else types.TaskIdParams
        cancelled = await client.cancel_task(of_task(id=(await send(client, "desks")).id))
        listed = IS_NEW and (await client.list_tasks(types.ListTasksRequest())).total_size
        try:
            await client.cancel_task(of_task(id="none"))
        except Exception as error:
            refusal = f"{type(error).__name__}: {error}"
    print(json.dumps([card.name, *map(as_json, (asked, done, cancelled)), listed, refusal]))


asyncio.run(main())
