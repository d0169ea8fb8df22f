"""An agent on the official SDK, of either generation: sdk_server.py PORT stream|poll."""

import asyncio
import sys

import uvicorn
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater

IS_NEW = not hasattr(types, "TextPart")
PORT, STREAMS = int(sys.argv[1]), sys.argv[2] == "stream"
cancelled = []

if IS_NEW:
    from a2a.helpers import new_data_part as data
    from a2a.helpers import new_task_from_user_message as new_task
    from a2a.helpers import new_text_message as new_message
    from a2a.helpers import new_text_part as text
else:
    from a2a.utils import new_agent_text_message as new_message
    from a2a.utils import new_task

    def text(words):
        return types.Part(root=types.TextPart(text=words))

    def data(value):
        return types.Part(root=types.DataPart(data=value))


class Parrot(AgentExecutor):
    async def execute(self, context, event_queue):
        said = context.get_user_input()
        if said == "cancelled?":
            await event_queue.enqueue_event(new_message(str(len(cancelled))))
            return
        if not (task := context.current_task):
            await event_queue.enqueue_event(task := new_task(context.message))
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work(updater.new_agent_message([text("Thinking.")]))
        if said == "ask":
            question = updater.new_agent_message([text("Which colour?")])
            await updater.requires_input(question, **{} if IS_NEW else {"final": True})
        elif said == "fail":
            await updater.failed(updater.new_agent_message([text("No seed.")]))
        elif said == "hang":
            await asyncio.sleep(600)
        elif said.startswith("count"):
            await updater.add_artifact([data({"parts": len(context.message.parts)})])
            await updater.complete()
        else:
            await updater.add_artifact([text("You said:")], artifact_id="a")
            await updater.add_artifact([text(f" {said}")], artifact_id="a", append=True)
            await updater.complete()

    async def cancel(self, context, event_queue):
        cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


url = f"http://127.0.0.1:{PORT}/"
about = {
    "name": "Parrot",
    "description": "Repeats things.",
    "version": "1",
    "capabilities": types.AgentCapabilities(streaming=STREAMS),
    "default_input_modes": ["text/plain"],
    "default_output_modes": ["text/plain"],
    "skills": [],
}
if IS_NEW:
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from starlette.applications import Starlette

    interface = types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    card = types.AgentCard(supported_interfaces=[interface], **about)
    handler = DefaultRequestHandler(Parrot(), InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
else:
    from a2a.server.apps import A2AStarletteApplication

    handler = DefaultRequestHandler(Parrot(), InMemoryTaskStore())
    app = A2AStarletteApplication(types.AgentCard(url=url, **about), handler).build()
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
