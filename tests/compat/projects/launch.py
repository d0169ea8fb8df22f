"""Runs the projects that are named and writes their reports.

It refuses every connection but those to the test's own server.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

SERVER = urlsplit(os.environ["OPENAI_API_BASE"])


def guard(event, arguments):
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments]}.get(event)
    if address and tuple(address[0][:2]) != (SERVER.hostname, SERVER.port):
        raise OSError(f"Not the test's server: {address}")


sys.addaudithook(guard)
library, *names = sys.argv[1:]
if library == "crewai_py":
    importlib.import_module("crewai_py.compat").install()
reports = {name: importlib.import_module(name).main() for name in names}
reports["library"] = importlib.import_module("crewai").Crew.__module__.partition(".")[0]
Path("reports.json").write_text(json.dumps(reports))
