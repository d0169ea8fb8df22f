"""Questions to a person on standard input, as CrewAI asks them."""

from __future__ import annotations

from crewai_py._util.threads import fork_safe_lock
from crewai_py.errors import ConfigError
from crewai_py.journal import Decision, Pending
from crewai_py.run.approvals import ask_on_terminal, has_terminal

_asking = fork_safe_lock()


def typed_line(prompt: str, shown: str = "") -> str:
    """One question at a time, whichever crew or flow asks. `shown` is printed above it."""
    with _asking:
        if shown:
            print(_printable(shown))
        return input(_printable(prompt)).strip()


def _printable(text: str) -> str:
    """A model's text must not be able to redraw the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def review_on_stdin(pending: Pending) -> Decision:
    """For `human_input=True`, where Enter accepts."""
    if pending.kind != "review":  # Only a tool of crewai_py's own asks. Enter must not allow it.
        return ask_on_terminal(pending) if has_terminal() else Decision(False, by="nobody")
    answer = f"{pending.agent} answers:\n{pending.text}"
    try:
        said = typed_line(f"{answer}\nPress Enter, or say what to change: ")
    except EOFError:
        raise ConfigError(
            "An answer needs a person's review, and standard input has ended. "
            "Run it on a terminal, or pass the crew a reviewer= or a journal=."
        ) from None
    return Decision(not said, by="terminal", feedback=said)
