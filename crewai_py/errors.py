"""Every error that the library raises.

CrewError
├── ConfigError      a mistake in your code or settings, found before any model call
├── ModelError       the model or its server failed; `reason` says how
├── OutputError      the model never gave a valid answer
├── GuardrailError   a check rejected the answer for good
├── LimitExceeded    a limit on tokens, calls, cost, turns or time was reached
├── RunCancelled     the caller cancelled the run
├── RunBusy          something else is already working on it
├── ToolError        raised by your tool: tell the model exactly this
└── StopRun          raised by your tool or hook: end the whole run
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal


class CrewError(Exception):
    """The base of the tree.

    An error that ended a run carries its `run_id`, and in `partial` the `CrewOutput` so far.
    Every subclass takes the message alone by position, so that errors can be pickled.
    """

    run_id: str | None = None
    partial: Any = None


class ConfigError(CrewError):
    """A mistake in a declaration or a setting. The message names the fix."""


ModelFailure = Literal[
    "auth",  # the key is missing, wrong or not allowed
    "quota",  # the account is out of credit; waiting does not help
    "rate_limit",  # still throttled after the retries
    "not_found",  # no such model
    "unreachable",  # no connection, or it broke
    "timeout",
    "overflow",  # the prompt does not fit the context window
    "no_tools",  # the model or server has no native tool calling
    "bad_call",  # the server threw away a malformed tool call; asking again may help
    "refusal",  # the model or a content filter declined
    "bad_request",
    "server",  # a 5xx, or a reply that makes no sense
]


class ModelError(CrewError):
    """A model call failed, after any retries. `status` is the HTTP status, if there was one."""

    def __init__(
        self, message: str, *, reason: ModelFailure = "server", status: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = status


class OutputError(CrewError):
    """No valid answer came. `raw` is the model's last text and `problems` what is wrong with it."""

    def __init__(self, message: str, *, raw: str = "", problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.raw = raw
        self.problems = list(problems)


class GuardrailError(CrewError):
    """A check rejected the answer, with no retry left. `raw` is the rejected text."""

    def __init__(self, message: str, *, raw: str = "", feedback: str = "") -> None:
        super().__init__(message)
        self.raw = raw
        self.feedback = feedback


class LimitExceeded(CrewError):
    """A limit was reached. `limit` is the keyword that set it, such as "tokens" or "max_iter"."""

    def __init__(self, message: str, *, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class RunCancelled(CrewError):
    """The run was cancelled through its `CancelToken`, or by closing its stream."""


class RunBusy(CrewError):
    """Something else is already working on this run or conversation."""


class ToolError(CrewError):
    """Raise it in a tool to fail the call and tell the model exactly this message."""


class StopRun(CrewError):
    """Raise it in a tool or a hook to end the whole run. The kickoff raises it in turn."""
