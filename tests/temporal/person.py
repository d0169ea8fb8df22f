"""Run with Temporal's SDK: starts refunds, decides what they ask, and prints how each ended.

A call in doubt is looked up in the bank's records, as a person would do.
"""

import asyncio
import json
import os
import sys
import urllib.request

from temporalio.client import Client
from temporalio.service import RPCError

from examples import temporal as example


def is_paid(order):
    with urllib.request.urlopen(os.environ["BANK_URL"]) as reply:
        return order in json.load(reply)


async def follow(client, order, amount):
    await example.start(client, order, amount)
    handle = client.get_workflow_handle(f"refund-{order}")
    result, asked = asyncio.create_task(handle.result()), {}
    while not (await asyncio.wait([result], timeout=3))[0]:
        try:
            requests = await handle.query(example.Refund.pending)
        except RPCError:  # The query went to a worker that is gone.
            continue
        for request in (each for each in requests if each["id"] not in asked):
            asked[request["id"]] = request["kind"]
            paid = request["kind"] == "in_doubt" and await asyncio.to_thread(is_paid, order)
            verdict = example.VERDICTS["paid" if paid else "approve"]
            await handle.signal("decide", {"pending_id": request["id"], "by": "ann", **verdict})
    return order, {"answer": result.result(), "asked": list(asked.values())}


async def main(command, *arguments):
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    if command == "signal":
        handle = client.get_workflow_handle(arguments[0])
        for decision in arguments[1:]:
            await handle.signal("decide", json.loads(decision))
    else:
        runs = [follow(client, *each) for each in json.loads(arguments[0]).items()]
        print(json.dumps(dict(await asyncio.gather(*runs))))


asyncio.run(main(*sys.argv[1:]))
