"""A blocking Redis client that any number of threads may share.

A command is sent at most once, since one whose reply is lost may have run. What a restart of the
server breaks is an idle connection, and that is noticed and replaced before anything is sent.

A refusal raises `RedisError`. No reply raises `NetError`: with the reason "connect" or "tls"
nothing was sent, and with any other the command may have run.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import ssl
import weakref
from collections.abc import Sequence
from typing import Any

from crewai_py._checks import expect_instance, expect_positive
from crewai_py.errors import ConfigError
from crewai_py.net.errors import NetError, timed_out
from crewai_py.net.redis_address import Address, parse
from crewai_py.net.redis_wire import Command, RedisError, ReplyParser, encode

__all__ = ["Command", "Redis", "RedisError"]

_MAX_IDLE = 16


class Redis:
    """Connects on first use. `timeout` is the longest silence of the server, in seconds."""

    def __init__(
        self, url: str, *, ssl_context: ssl.SSLContext | None = None, timeout: float | None = 30
    ) -> None:
        expect_instance(ssl_context, ssl.SSLContext, "ssl_context=")
        expect_positive(timeout, "timeout=")
        self.address = parse(url)
        if ssl_context and not self.address.tls:
            raise ConfigError("ssl_context= is for TLS, so start the URL with rediss://.")
        self._context = (ssl_context or _trusting(self.address)) if self.address.tls else None
        self._timeout = timeout
        self._idle: list[Connection] = []  # No lock, which a fork could copy while it is held.
        weakref.finalize(self, _close_all, self._idle)

    def __repr__(self) -> str:
        return f"Redis({str(self.address)!r})"

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """The replies, in one round trip. All commands run, and the first refusal is raised."""
        connection = self._take()
        try:
            return connection.pipeline(commands)
        finally:
            if connection.is_open and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)
            else:
                connection.close()

    def script(self, source: str, keys: Command = (), arguments: Command = ()) -> Any:
        """Run Lua. The source is sent only to a server that does not have it yet."""
        digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        try:
            return self.call("EVALSHA", digest, len(keys), *keys, *arguments)
        except RedisError as error:
            if error.code != "NOSCRIPT":
                raise
        return self.call("EVAL", source, len(keys), *keys, *arguments)

    def close(self) -> None:
        """Close the idle connections. A later command opens a new one."""
        _close_all(self._idle)

    def _take(self) -> Connection:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle.pop()).is_alive():
                connection.close()
            return connection
        connection = Connection(_dial(self.address, self._context, self._timeout), self.address)
        try:
            _sign_in(connection, self.address)
        except BaseException:
            connection.close()
            raise
        return connection


class Connection:
    """For one thread at a time."""

    def __init__(self, channel: socket.socket, address: Address) -> None:
        self._socket = channel
        self._address = address
        self._parser = ReplyParser()
        self._process = os.getpid()

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def is_alive(self) -> bool:
        """Whether it is this process's own, and the server has not hung up on it."""
        if self._process != os.getpid():
            return False
        timeout = self._socket.gettimeout()
        self._socket.settimeout(0)
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        finally:
            self._socket.settimeout(timeout)
        return False

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self._accepted(self._exchange(commands))

    def close(self) -> None:
        self._socket.close()  # No shutdown, which would also end it for the parent of a fork.

    def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        request = memoryview(b"".join(map(encode, commands)))
        replies: list[Any] = []
        try:
            while request:  # `sendall` would hold the whole of a large request to the timeout.
                request = request[self._socket.send(request[: 2**18]) :]
            while len(replies) < len(commands):
                if not (chunk := self._socket.recv(2**18)):
                    raise ConnectionResetError
                replies += self._parser.feed(chunk)
        except BaseException as error:
            self.close()  # Or the next command would get this one's reply.
            if isinstance(error, OSError | ValueError):
                raise _broken(self._address, error) from None
            raise
        return replies

    def _accepted(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, RedisError):
                if reply.code == "READONLY":  # After a fail-over, the name may lead elsewhere.
                    self.close()
                advice = " Put the password in the URL." if reply.code == "NOAUTH" else ""
                raise RedisError(f"{self._address} answered: {reply}{advice}", code=reply.code)
        return replies


def _close_all(idle: list[Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


def _trusting(address: Address) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=address.ca_file)
    except OSError as error:
        raise ConfigError(
            f"ssl_ca_certs= in the Redis URL must name a PEM file of certificates: {error}."
        ) from error


def _dial(address: Address, context: ssl.SSLContext | None, seconds: float | None) -> socket.socket:
    try:
        channel = socket.create_connection((address.host, address.port), seconds)
    except OSError as error:
        raise NetError(
            f"Cannot connect to {address} ({error.strerror or error}). "
            "Check the address and that the server is up."
        ) from error
    try:
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        return context.wrap_socket(channel, server_hostname=address.host) if context else channel
    except OSError as error:
        channel.close()
        advice = (
            "If a private authority signed its certificate, add ?ssl_ca_certs=FILE to the URL."
            if isinstance(error, ssl.SSLCertVerificationError)
            else "If it does not speak TLS, write redis:// in its URL."
        )
        message = f"The TLS handshake with {address} failed ({error}). {advice}"
        raise NetError(message, reason="tls") from error


def _sign_in(connection: Connection, address: Address) -> None:
    user = [address.user] if address.user else []
    try:
        if user or address.password:
            connection.pipeline([["AUTH", *user, address.password]])
    except RedisError as error:
        code = error.code  # Raised below, with no context: a server's own words may quote AUTH.
    else:
        if address.database:
            connection.pipeline([["SELECT", address.database]])
        return
    raise RedisError(f"{address} refused the URL's user or password ({code}).", code=code)


def _broken(address: Address, error: OSError | ValueError) -> NetError:
    if isinstance(error, TimeoutError):
        return timed_out(str(address))
    if isinstance(error, ValueError):
        return NetError(f"{address} does not answer as Redis. Check the port.", reason="protocol")
    advice = "" if address.tls else " If it expects TLS, write rediss:// in its URL."
    return NetError(f"{address} closed the connection before it answered.{advice}", reason="closed")
