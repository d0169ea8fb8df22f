"""The host's side of ASGI's lifespan protocol."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from crewai_py.errors import CrewError
from crewai_py.net.host_exchange import ASGIApp, Event, log


@contextlib.asynccontextmanager
async def lifespan(app: ASGIApp, state: dict[str, Any]) -> AsyncIterator[None]:
    to_app: asyncio.Queue[Event] = asyncio.Queue()
    from_app: asyncio.Queue[Event] = asyncio.Queue()

    async def run() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}
        try:
            await app(scope, to_app.get, from_app.put)
        except Exception:  # By the specification, this is how an app says that it has none.
            log.debug("The app left the lifespan protocol.", exc_info=True)
        for _ in range(2):  # Nobody must wait for an answer to either question.
            from_app.put_nowait({"type": ""})

    async def failure_of(stage: str) -> str | None:
        to_app.put_nowait({"type": f"lifespan.{stage}"})
        answer = await from_app.get()
        return answer.get("message", "") if answer["type"].endswith(".failed") else None

    task = asyncio.create_task(run())
    try:
        if (message := await failure_of("startup")) is not None:
            raise CrewError(f"The app failed to start. {message}")
        yield
        if (message := await failure_of("shutdown")) is not None:
            log.error("The app failed to shut down. %s", message)
    finally:
        task.cancel()
