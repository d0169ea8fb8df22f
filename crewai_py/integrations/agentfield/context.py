"""The call that the running code is serving."""

from __future__ import annotations

import contextvars
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from crewai_py.net.asgi import HttpError

ID = re.compile(r"(?!\.+$)[ -~]{1,256}")  # It may become a part of a path.


@dataclass(frozen=True, kw_only=True)
class ExecutionContext:
    """The ids are the caller's word: only a token says who is calling."""

    target: str
    """What was called, as "node.name"."""
    execution_id: str
    run_id: str
    """AgentField's, which all the executions that stem from one call share."""
    parent_execution_id: str | None = None
    session_id: str | None = None
    actor_id: str | None = None
    _asking: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)
    """Held while a reviewer waits, since an execution has room for one approval at a time."""


current: contextvars.ContextVar[ExecutionContext | None] = contextvars.ContextVar(
    "crewai_py.agentfield", default=None
)


def new_id(kind: str) -> str:
    return f"{kind}_{os.urandom(12).hex()}"


def context_of(target: str, headers: Mapping[str, str]) -> ExecutionContext:
    def read(name: str) -> str | None:
        if (value := headers.get(f"x-{name}-id")) and not ID.fullmatch(value):
            raise HttpError(
                400, f"The header X-{name.title()}-ID takes up to 256 ASCII characters."
            )
        return value or None

    return ExecutionContext(
        target=target,
        execution_id=read("execution") or new_id("exec"),
        run_id=read("run") or read("workflow") or new_id("run"),
        parent_execution_id=read("parent-execution"),
        session_id=read("session"),
        actor_id=read("actor"),
    )


def lineage(session_id: str | None, actor_id: str | None) -> dict[str, str]:
    """The headers that make a call a child of the running execution, or else a new run."""
    serving = current.get()
    run_id = serving.run_id if serving else new_id("run")
    node_id = serving and serving.target.partition(".")[0]
    headers = {
        "x-run-id": run_id,
        "x-workflow-id": run_id,
        "x-parent-execution-id": serving and serving.execution_id,
        "x-caller-agent-id": node_id,
        "x-agent-node-id": node_id,
        "x-session-id": (serving and serving.session_id) or session_id,
        "x-actor-id": (serving and serving.actor_id) or actor_id,
    }
    return {name: value for name, value in headers.items() if value}
