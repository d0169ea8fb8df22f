"""What a caller is told of a run that failed."""

from __future__ import annotations

from crewai_py import errors

# Their messages are about the caller's own run. Others may name the server's paths and hosts.
_FOR_THE_CALLER = (
    errors.StopRun,
    errors.LimitExceeded,
    errors.GuardrailError,
    errors.OutputError,
    errors.RunBusy,
    errors.RunCancelled,
    errors.RunNotFound,
)


def explanation(error: BaseException, *, in_full: bool) -> str:
    if isinstance(error, errors.ToolError):
        return str(error)
    kind = type(error).__name__
    if in_full or isinstance(error, _FOR_THE_CALLER):
        return f"The run failed with {kind}: {errors.message_of(error)}"
    reason = f" ({error.reason})" if isinstance(error, errors.ModelError) else ""
    return f"The run failed with {kind}{reason}. The server's log has the cause."
