"""From a run's events to MCP's progress notifications."""

from __future__ import annotations

import math
from typing import Any

from crewai_py.mcp.server.callers import Caller
from crewai_py.net.jsonrpc import Id
from crewai_py.run.events import Event

_ENDS = {f"{kind}_{end}" for kind in ("task", "step") for end in ("completed", "failed", "skipped")}
_SIGNS_OF_LIFE = {
    "task_started": "Started {name}",
    "step_started": "Started {name}",
    "llm_call_completed": "{agent} is working",
    "tool_started": "Using {name}",
    "tool_progress": "Using {name}",
}


class ProgressReporter:
    """A listener. It counts a run's own tasks or steps, or passes on a lone tool's reports.

    Progress must rise with every notification, and clients put off their timeouts on each. So
    whatever else happens counts as a fraction of the next task.
    """

    wants_content = True

    def __init__(self, caller: Caller, token: Id, total: int | None) -> None:
        self._caller, self._token, self._total = caller, token, total
        self._done = self._signs = 0
        self._last = -math.inf
        self._has_own_scale = False

    async def __call__(self, event: Event) -> None:
        depth = event.step.count("/")
        if event.type in _ENDS and depth == 1:
            self._done, self._signs = self._done + 1, 0
            self._send(self._done, self._total, f"{event.name} {event.type.partition('_')[2]}")
        elif event.step.startswith("/call#") and depth == 2:  # A tool that is served by itself.
            if event.type == "tool_progress":
                self._has_own_scale, message = True, (event.content or {}).get("message")
                self._send(event.attrs.get("progress"), event.attrs.get("total"), message)
        elif event.type in _SIGNS_OF_LIFE and not (event.replayed or self._has_own_scale):
            message = _SIGNS_OF_LIFE[event.type].format(name=event.name, agent=event.agent)
            self._send(self._done + self._signs / (self._signs + 10), self._total, message)
            self._signs += 1

    def start_over(self) -> None:
        """A resumed run replays its tasks."""
        self._done = self._signs = 0

    def _send(self, progress: Any, total: Any, message: Any) -> None:
        if _is_number(progress) and progress > self._last:
            self._last = progress
            params = {"progressToken": self._token, "progress": progress}
            params |= {"total": total} if _is_number(total) else {}
            params |= {"message": str(message)} if message else {}
            self._caller.notify("notifications/progress", params)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
