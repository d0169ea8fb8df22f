"""One run, seen as events, as progress and as log records. Set MODEL to use a real model."""

import logging
import os

from crewai_py import Agent, Crew, Event, Progress, RedactingFilter, Task
from crewai_py.testing import MockLLM


def on_event(event: Event) -> None:
    if event.usage:
        print(f"{event.agent} used {event.usage.total_tokens} tokens on {event.task}")


def on_progress(progress: Progress) -> None:
    if progress.event.type == "task_completed":
        print(f"{progress.done} of {progress.total} tasks done")


handler = logging.StreamHandler()
handler.addFilter(RedactingFilter())
logging.basicConfig(level=logging.INFO, handlers=[handler])

llm = os.environ.get("MODEL") or MockLLM(["Glow", "Glow: read all night."])
crew = Crew(
    [Agent("Writer", llm=llm)],
    [Task("Name a lamp, in one word."), Task("Write a short slogan with that name.")],
    on_event=on_event,
    on_progress=on_progress,
    logger=logging.getLogger("shop"),
)
print(crew.kickoff())
