"""How an exchange fails.

Keys travel in paths, queries and headers, and servers echo them. So a message names scheme, host
and port, and quotes nothing else that was sent or received.
"""

from __future__ import annotations

from typing import Literal

from crewai_py.errors import CrewError

NetFailure = Literal[
    "connect",  # no connection within the time allowed for one; nothing was sent
    "tls",  # a bad certificate or a failed handshake; nothing was sent
    "timeout",
    "closed",  # the connection ended before the reply did
    "protocol",  # the reply is not HTTP that we can read
    "too_large",
    "proxy",  # the proxy is unusable, unreachable or said no
    "blocked",  # by the address guard
    "redirects",  # too many of them
]


class NetError(CrewError):
    """No whole reply came. A reply with an error status is a reply, and does not raise this."""

    def __init__(self, message: str, *, reason: NetFailure = "connect") -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def never_sent(self) -> bool:
        """The server cannot have acted on the request."""
        return self.reason in ("connect", "tls", "proxy")

    @property
    def is_passing(self) -> bool:
        """The same request may work later."""
        return self.reason in ("connect", "timeout", "closed", "proxy")


def timed_out(origin: str) -> NetError:
    return NetError(
        f"{origin} did not finish answering in time. If it is only slow, raise the timeout.",
        reason="timeout",
    )
