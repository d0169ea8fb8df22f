"""Holds back the answers that a crew's guardrails may yet reject.

Those guardrails check the crew's answer, which is that of the last task to complete. So if all the
tasks after one may be skipped or fail, its answer may have to stand in for theirs. Until it has
been superseded or has passed, only the later tasks see it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from crewai_py.process.casting import Casting

Publish = Callable[[], Awaitable[None]]


class StandIns:
    def __init__(self, casting: Casting) -> None:
        schedule = casting.schedule
        required = [g for g in schedule.groups if not (g.stage and g.stage.optional)]
        waves = [wave for group in required for wave in group.waves if casting.crew.fail_fast]
        self._firm = {index for wave in waves for index in wave}
        """The tasks that, once started, either complete or end the run."""
        first = max((i for i in self._firm if not schedule.tasks[i].condition), default=0)
        count = len(schedule.tasks)
        self.tasks = range(first, count) if first < count - 1 else range(0)
        """The last task is among them, so that answers are published in declared order."""
        self._held: dict[int, Publish] = {}
        self._lock = asyncio.Lock()

    def hold(self, index: int, publish: Publish) -> None:
        self._held[index] = publish

    async def note_start(self, index: int) -> None:
        """That task may read the files of those before it, so they are written if they can be."""
        if index in self._firm:
            await self.publish_before(index)

    async def publish_before(self, index: int) -> None:
        async with self._lock:
            for earlier in sorted(each for each in self._held if each < index):
                await self._held.pop(earlier)()
