"""A conversation with an agent or a crew."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from typing import Unpack

from crewai_py._checks import as_list, expect, expect_text
from crewai_py.agent import Agent, MessageOptions
from crewai_py.crew import Crew
from crewai_py.errors import RunBusy
from crewai_py.llm.base import Prompt, as_messages
from crewai_py.llm.images import Image
from crewai_py.llm.messages import Message
from crewai_py.process.message import message_run
from crewai_py.run.blocking import run_blocking
from crewai_py.run.outputs import CrewOutput
from crewai_py.run.step import Sink
from crewai_py.run.stream import RunStream


class Conversation:
    """It holds the messages, so the agent or crew stays free to serve other people.

    Each turn is an ordinary run. One that fails leaves `messages` as it was.
    """

    def __init__(
        self, partner: Agent | Crew, messages: Prompt = (), **options: Unpack[MessageOptions]
    ) -> None:
        """`messages` continues an earlier conversation. `options` apply to every turn."""
        expect(isinstance(partner, Agent | Crew), "Conversation()", "an Agent or a Crew", partner)
        self.partner = partner
        self.messages: list[Message] = as_messages(messages)
        self._options = options
        self._turn = threading.Lock()

    def send(self, message: str, **options: Unpack[MessageOptions]) -> CrewOutput:
        return run_blocking(self.send_async(message, **options))

    async def send_async(self, message: str, **options: Unpack[MessageOptions]) -> CrewOutput:
        return await self._prepare(message, options)(None)

    def send_stream(
        self, message: str, *, hold: bool = False, **options: Unpack[MessageOptions]
    ) -> RunStream:
        return RunStream(self._prepare(message, options), hold)

    def _prepare(
        self, text: str, given: MessageOptions
    ) -> Callable[[Sink | None], Awaitable[CrewOutput]]:
        expect_text(text, "A conversation's message", required=True)
        options = self._options | given
        images = [Image.load(each) for each in as_list(options.pop("images", ()), "images=")]
        message = Message("user", text, images)

        async def turn(sink: Sink | None) -> CrewOutput:
            if not self._turn.acquire(blocking=False):
                raise RunBusy(
                    "This conversation is still answering a message. Wait for that first."
                )
            try:
                output = await message_run(self.partner, [*self.messages, message], options).run(
                    sink
                )
                self.messages += [message, Message("assistant", output.raw)]
                return output
            finally:
                self._turn.release()

        return turn
