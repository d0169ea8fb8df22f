import ipaddress
import socket

import pytest


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The only names that resolve here: a name's addresses, or a function that gives them."""
    table = {"localhost": ["127.0.0.1"]}

    def getaddrinfo(host, port, *args, **keywords):
        if host not in table:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        found = table[host]() if callable(table[host]) else table[host]
        family = {True: socket.AF_INET6, False: socket.AF_INET}
        return [(family[":" in each], socket.SOCK_STREAM, 6, "", (each, 0)) for each in found]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return table


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Even a broken guard must not send a packet anywhere else."""
    connect = socket.socket.connect

    def checked(sock, address):
        assert ipaddress.ip_address(address[0]).is_loopback
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", checked)
