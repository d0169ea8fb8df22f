"""Real Chromium, driven over WebDriver. `.ci/peers` installs it; without it the test skips.

with chromium() as browser:
    browser.open(url_or_path)
    browser.click("#send")
    browser.wait("return document.querySelector('.reply')?.textContent")
"""

import base64
import contextlib
import http.client
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.peers import free_port, listening

ENTER = "\ue007"
PATIENCE = 90
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    # Chromium looks up its maker's hosts at every start; this keeps it on loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


class BrowserError(AssertionError):
    pass


@contextlib.contextmanager
def chromium(width=1280, height=900):
    """A browser with an empty profile. Starting takes seconds, so share one within a module."""
    binary = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH: run `.ci/peers FOLDER`")
    port = free_port()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        listening([driver, f"--port={port}"], port, HOME=home),
    ):
        flags = [*FLAGS, f"--user-data-dir={home}/profile"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium does not start as root otherwise.
        wanted = {
            "goog:chromeOptions": {"binary": binary, "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        session = _ask(port, "POST", "/session", {"capabilities": {"alwaysMatch": wanted}})
        browser = Browser(port, session["sessionId"])
        try:
            browser.resize(width, height)
            yield browser
        finally:
            browser.command("DELETE", "")


class Browser:
    """Elements are named by CSS selectors."""

    def __init__(self, port, session):
        self._port, self._session = port, session

    def open(self, page):
        """Loads a URL, or a file given as a `Path`."""
        url = page.absolute().as_uri() if isinstance(page, Path) else page
        self.command("POST", "/url", {"url": url})

    def run(self, script, *arguments):
        """Runs a function body, whatever the page's CSP, and gives what it returns."""
        return self.command("POST", "/execute/sync", {"script": script, "args": arguments})

    def wait(self, script, *arguments):
        """Runs `script` until it returns something true, and gives that."""
        deadline = time.monotonic() + PATIENCE
        while not (value := self.run(script, *arguments)):
            if time.monotonic() > deadline:
                shown = self.text("body")[:2000]
                raise BrowserError(f"Never true: {script} {arguments}\nThe page shows:\n{shown}")
            time.sleep(0.05)
        return value

    def text(self, selector):
        """What the element shows."""
        return self.command("GET", f"{self._element(selector)}/text")

    def click(self, selector):
        self.command("POST", f"{self._element(selector)}/click", {})

    def type(self, selector, text):
        self.command("POST", f"{self._element(selector)}/value", {"text": text})

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.command("GET", "/screenshot")))

    def errors(self):
        """The console's errors since the last call: exceptions, CSP refusals, failed loads."""
        lines = self.command("POST", "/se/log", {"type": "browser"})
        return [line["message"] for line in lines if line["level"] == "SEVERE"]

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)

    def emulate(self, *, dark=False, media="screen"):
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.devtools("Emulation.setEmulatedMedia", media=media, features=[scheme])

    def devtools(self, method, **parameters):
        return self.command("POST", "/goog/cdp/execute", {"cmd": method, "params": parameters})

    def command(self, method, path, body=None):
        return _ask(self._port, method, f"/session/{self._session}{path}", body)

    def _element(self, selector):
        self.wait("return document.querySelector(arguments[0]) !== null", selector)
        found = self.command("POST", "/element", {"using": "css selector", "value": selector})
        return f"/element/{next(iter(found.values()))}"


def _ask(port, method, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2 * PATIENCE)
    with contextlib.closing(connection):
        payload = None if body is None else json.dumps(body)
        connection.request(method, path, payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        value = json.load(response)["value"]
    if response.status != 200:
        raise BrowserError(f"{method} {path}: {value['message']}")
    return value
