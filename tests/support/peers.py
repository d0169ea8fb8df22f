"""The outside MCP and A2A programs that `.ci/peers` installs. Each skips the test if absent."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def _installed(relative):
    folder = os.environ.get("CREWAI_PY_PEERS")
    if not (folder and Path(folder, relative).exists()):
        pytest.skip(f"needs {relative}: run `.ci/peers FOLDER` and set CREWAI_PY_PEERS=FOLDER")
    return str(Path(folder, relative).absolute())


def sdk_python(generation):
    """An interpreter: "new" has mcp 2, a2a-sdk 1 and FastAPI; "old" has mcp 1 and a2a-sdk 0.3."""
    return _installed(f"{generation}/bin/python")


def node_command(package):
    """What runs "conformance", "server-everything" or "server-filesystem", on loopback alone."""
    script = _installed(f"npm/node_modules/@modelcontextprotocol/{package}/dist/index.js")
    return [_installed("node/bin/node"), "-r", _installed("npm/loopback.cjs"), script]


def bare_environment(**more):
    """For a peer: none of the developer's keys, and no tracing."""
    return {"PATH": os.defpath, "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false", **more}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command, port, **environment):
    """Runs `command` for the block, which starts once it listens on `port`. Gives the process."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [str(each) for each in command],
            env=bare_environment(**environment),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _accepts(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"The peer did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
