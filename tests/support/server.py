"""A real HTTP server on loopback, with a thread for each connection.

    with serve([Response(429, headers={"Retry-After": "0"}), Response(json={"n": 1})]) as server:
        ...  # use server.url
    assert server.requests[1].json == {...}

`serve` takes a function from `Request` to `Response`, a list of responses to use in order, or one
response for every request. A handler's exception, or a request beyond the list, is answered with a
500 and raised when the block ends.

    Response(chunks=[b"a", b"b"])      a chunked body; a generator may wait between its pieces
    Response(chunks=[b"a", STALL])     ... that then hangs, until the client gives up
    Response(chunks=[b"a", CLOSE])     ... that is cut short
    Response(raw=b"HTTP/1.1 ...")      exactly these bytes (or pieces), and then a close
    Response(body=b"a", close=True)    a close after the reply, with no warning in its headers
    STALL, CLOSE                       as the response: no answer at all
"""

import contextlib
import json
import socket
import ssl
import threading
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl

CERTS = Path(__file__).with_name("certs")
CA_FILE = str(CERTS / "authority.pem")  # For SSL_CERT_FILE.

STALL = object()
CLOSE = object()
_NO_JSON = object()


@dataclass
class Request:
    method: str
    target: str  # As it was sent.
    headers: dict  # By lower-case name.
    body: bytes
    server_name: str | None = None  # What the client asked for in the TLS handshake.

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    status: int = 200
    json: object = _NO_JSON
    body: bytes | str = b""
    chunks: object = None
    headers: dict = field(default_factory=dict)
    raw: object = None  # A piece may also be a function, which is given the socket.
    close: bool = False

    def pieces(self, method):
        if self.raw is not None:
            yield from [self.raw] if isinstance(self.raw, bytes) else self.raw
            yield CLOSE
            return
        headers, body = {}, self.body.encode() if isinstance(self.body, str) else self.body
        if self.json is not _NO_JSON:
            headers["content-type"], body = "application/json", json.dumps(self.json).encode()
        if self.chunks is None:
            headers["content-length"] = len(body)
        else:
            headers["transfer-encoding"] = "chunked"
        headers |= {name.lower(): value for name, value in self.headers.items()}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {self.status} Test\r\n{lines}\r\n".encode()
        yield head if method == "HEAD" else head + body
        if self.chunks is not None and method != "HEAD":
            yield from map(_frame, filter(None, self.chunks))
            yield b"0\r\n\r\n"
        if self.close:
            yield CLOSE


def _frame(chunk):
    chunk = chunk.encode() if isinstance(chunk, str) else chunk
    return b"%x\r\n%b\r\n" % (len(chunk), chunk) if isinstance(chunk, bytes) else chunk


class Server:
    def __init__(self, handler, tls, host, read_body):
        self.requests = []
        self.connections = 0  # Accepted so far.
        self.errors = []
        self._handler = _as_function(handler)
        self._tls = tls and _server_context("server" if tls is True else tls)
        self._read_body = read_body
        self._open = {}  # Each connection's thread, and its socket.
        self._stopping = False
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=2048)
        self.host, self.port = self._listener.getsockname()[:2]
        self.url = f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def open_connections(self):
        """The server hears of a close a moment late, so ask through `eventually`."""
        return len(self._open)

    def drop_connections(self):
        for sock in list(self._open.values()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # Beneath any TLS.

    def stop(self):
        self._stopping = True
        with socket.socket(self._listener.family) as knock:  # Closing would not end an accept.
            knock.connect((self.host, self.port))
            self._acceptor.join()
        self._listener.close()
        self.drop_connections()
        deadline = time.monotonic() + 0.5  # A handler may be asleep.
        for thread in list(self._open):
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self):
        while True:
            sock, _ = self._listener.accept()
            if self._stopping:
                sock.close()
                return
            self.connections += 1
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    sock = self._tls.wrap_socket(sock, True, do_handshake_on_connect=False)
            thread = threading.Thread(target=self._converse, args=(sock,), daemon=True)
            self._open[thread] = sock
            thread.start()

    def _converse(self, sock):
        try:
            with contextlib.suppress(OSError), sock, sock.makefile("rb") as stream:
                while (request := self._read(stream, sock)) and self._answer(request, sock):
                    pass
        except Exception as error:
            self.errors.append(error)
        finally:
            del self._open[threading.current_thread()]

    def _read(self, stream, sock):
        if not stream.peek(1)[:1].isalpha():  # The end, or TLS spoken to a plain server.
            sock.sendall(b"HTTP/1.1 400 Not HTTP\r\n\r\n" if stream.peek(1) else b"")
            return None
        method, target, _ = stream.readline().decode("latin-1").split(" ")
        headers = {}
        while line := stream.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        body = stream.read(int(headers.get("content-length", 0))) if self._read_body else b""
        request = Request(method, target, headers, body, getattr(sock, "asked_for", None))
        self.requests.append(request)
        return request

    def _answer(self, request, sock):
        """Whether the connection goes on."""
        try:
            response = self._handler(request)
        except Exception as error:
            self.errors.append(error)
            response = Response(500, body=repr(error))
        for piece in [response] if response in (STALL, CLOSE) else response.pieces(request.method):
            while piece is STALL and sock.recv(65536):
                pass
            if piece in (STALL, CLOSE):
                return False
            piece(sock) if callable(piece) else sock.sendall(piece)
        return True


@contextlib.contextmanager
def serve(handler, *, tls=False, host="127.0.0.1", read_body=True):
    """`tls` is True, or the name of another certificate in `certs`, such as "expired"."""
    server = Server(handler, tls, host, read_body)
    try:
        yield server
    finally:
        server.stop()
        if server.errors:
            raise server.errors[0]


def _as_function(handler):
    if callable(handler):
        return handler
    if not isinstance(handler, list | tuple):
        return lambda request: handler
    responses = iter(handler)

    def next_response(request):
        response = next(responses, None)
        assert response, f"No response is left for {request.method} {request.path}."
        return response(request) if callable(response) else response

    return next_response


@cache
def _server_context(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTS / f"{name}.pem", CERTS / "test-only.key")
    context.sni_callback = lambda sock, name, _: setattr(sock, "asked_for", name)
    return context


@cache
def trusting_context():
    """A client's context that trusts the test authority alone, under the strictest rules."""
    context = ssl.create_default_context(cafile=CA_FILE)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


@contextlib.contextmanager
def refusing_url():
    """The URL of a port that refuses connections, and that nothing else can take meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        sock.connect(listener.getsockname())  # macOS is silent on a port that is merely bound.
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"


def eventually(condition, seconds=5.0):
    """Whether `condition()` comes true in time. It blocks: in a coroutine, use `to_thread`."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())
