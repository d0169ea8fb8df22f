"""The HTTP/1.1 client that every subpackage uses. Only `AddressGuard` is meant for users."""

from crewai_py.net.client import request
from crewai_py.net.errors import NetError
from crewai_py.net.guard import AddressGuard
from crewai_py.net.lines import LineSplitter, ServerEvent, SSEParser
from crewai_py.net.response import Response

__all__ = [
    "AddressGuard",
    "LineSplitter",
    "NetError",
    "Response",
    "SSEParser",
    "ServerEvent",
    "request",
]
