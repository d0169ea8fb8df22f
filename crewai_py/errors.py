"""Every error that the library raises.

CrewError
├── ConfigError      a mistake in your code or settings, found before any model call
├── ModelError       the model or its server failed; `reason` says how
├── OutputError      the model never gave a valid answer
├── GuardrailError   a check rejected the answer for good
├── LimitExceeded    a limit on tokens, calls, cost, turns or time was reached
├── RunPaused        the run waits for a person; `pending` says for what
├── RunDiverged      the code or the inputs are not those of the recorded run
├── RunCancelled     the caller cancelled the run
├── RunBusy          something else is already working on it
├── RunNotFound      the journal has no such run, or none of this owner
├── JournalError     the journal cannot be read or written, or fails verification
├── ToolError        raised by your tool: tell the model exactly this
│   └── OutcomeUnknown   the same, but the call may have done its work
└── StopRun          raised by your tool or hook: end the whole run
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import Sequence
from typing import Any, Literal, TypeVar


class CrewError(Exception):
    """The base of the tree.

    An error that ended a run carries its `run_id`, and in `partial` the `CrewOutput` so far.
    Every subclass takes the message alone by position, so that errors can be pickled.
    """

    run_id: str | None = None
    partial: Any = None
    _public_message: str | None = None
    """What others read in place of its message."""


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
    """A limit was reached. `limit` is the keyword that set it, such as "tokens" or "max_iter".

    At "max_iter", `raw` is the best answer that the agent could give.
    """

    def __init__(self, message: str, *, limit: str = "", raw: str = "") -> None:
        super().__init__(message)
        self.limit = limit
        self.raw = raw


class RunPaused(CrewError):
    """The run waits for decisions on `pending`. Decide them, then kick it off again by its id."""

    def __init__(self, message: str, *, pending: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.pending = list(pending)


class RunDiverged(CrewError):
    """What is running is not what was recorded. `step` and `field` say where."""

    def __init__(self, message: str, *, step: str = "", field: str = "") -> None:
        super().__init__(message)
        self.step = step
        self.field = field


class RunCancelled(CrewError):
    """The run was cancelled: by its `CancelToken`, by closing its stream, or in the journal."""


class RunBusy(CrewError):
    """Something else is already working on this run or conversation."""


class RunNotFound(CrewError):
    """The journal has no run of this id, or it is another owner's."""


class JournalError(CrewError):
    """The journal could not be read or written. What it had stored is unchanged."""


class ToolError(CrewError):
    """Raise it in a tool to fail the call and tell the model exactly this message."""


class OutcomeUnknown(ToolError):
    """Raise it in a tool whose request was sent but never answered, so the call is in doubt."""


class StopRun(CrewError):
    """Raise it in a tool or a hook to end the whole run. The kickoff raises it in turn."""


E = TypeVar("E", bound=CrewError)

# Their messages are written for a model or a caller, and are about that reader's own run.
_PUBLIC = (ToolError, StopRun, LimitExceeded, GuardrailError, RunBusy, RunCancelled, RunNotFound)


def message_of(error: BaseException) -> str:
    """For the developer, with credentials masked."""
    from crewai_py._util.masking import masked

    try:
        return masked(str(error))
    except Exception:  # A broken `__str__` must not hide the error itself.
        return "(its message cannot be shown)"


def described(error: BaseException) -> str:
    """For the developer: its class and its message."""
    return f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")


def crashed(kind: type[E], who: str, crash: BaseException, advice: str = "") -> E:
    """The error for a crash in the user's code. It quotes the crash, so it is never public."""
    from crewai_py._util.masking import masked

    error = kind(f"{who} raised {masked(repr(crash))}. {advice}".rstrip())
    return told_as("", error)


def told_as(public: str, error: E) -> E:
    """`error`, whose own message is for the developer alone."""
    error._public_message = public
    return error


def public_message(error: BaseException, *, trusted: bool = False) -> str:
    """What a model, a remote caller or a stream may read of `error`'s message: often nothing.

    Any other message may hold a host, a path or a password. A `trusted` caller, who runs the
    program, also reads the library's other errors, but nobody reads the user's own exceptions.
    """
    if not isinstance(error, CrewError):
        return ""
    if error._public_message is not None:
        return error._public_message
    # What is wrong with an answer often quotes it, and that answer was never published.
    if isinstance(error, GuardrailError) and error.feedback:
        return str(error).partition(f": {error.feedback}")[0] + "."
    if isinstance(error, OutputError):
        return str(error).partition(":\n")[0].removesuffix(".") + "."
    if isinstance(error, _PUBLIC):
        return str(error)
    return message_of(error) if trusted else ""


def is_public(error: BaseException) -> bool:
    """Whether its public message explains it. If not, its cause belongs in the log."""
    return isinstance(error, (*_PUBLIC, OutputError)) and error._public_message is None


def public_description(error: BaseException, *, trusted: bool = False) -> str:
    """Its class, and its message if that is public."""
    if message := public_message(error, trusted=trusted):
        return f"{type(error).__name__}: {message}"
    return type(error).__name__ + (f" ({error.reason})" if isinstance(error, ModelError) else "")


def as_stored(error: Exception) -> list[Any]:
    """What a journal keeps of an error: the arguments of `rebuilt`."""
    details = {k: v for k, v in vars(error).items() if isinstance(v, str | int) and k != "run_id"}
    return [type(error).__name__, message_of(error), details]


def rebuilt(name: str, message: str, details: dict[str, Any] | None = None) -> CrewError:
    kinds = {kind.__name__: kind for kind in CrewError.__subclasses__()}
    error = kinds[name](message) if name in kinds.keys() & globals() else CrewError(message)
    vars(error).update(details or {})
    return error


def log_error(
    logger: logging.Logger,
    message: str,
    error: BaseException,
    level: int = logging.ERROR,
    **extra: object,
) -> None:
    """A crash is logged with its traceback: as masked text alone, if that holds a credential."""
    from crewai_py._util.masking import masked

    exc_info = None
    if public_message(error, trusted=True):  # One of our own, whose message says it all.
        message += f" {described(error)}"
    elif (safe := masked(trace := "".join(traceback.format_exception(error)))) != trace:
        message += f"\n{safe.rstrip()}"
    else:
        exc_info = error
    logger.log(level, "%s", message, exc_info=exc_info, extra=extra, stacklevel=2)
