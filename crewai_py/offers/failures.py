"""What a caller is told of a run that failed."""

from __future__ import annotations

from crewai_py.errors import ToolError, public_description, public_message


def explanation(error: BaseException, *, in_full: bool) -> str:
    message = public_message(error, trusted=in_full)
    if isinstance(error, ToolError):
        return message
    told = f"The run failed with {public_description(error, trusted=in_full)}"
    return told if message else f"{told}. The server's log has the cause."
