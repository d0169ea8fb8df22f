"""Runs the project's pages and examples as a user does: in a process and a folder of their own."""

import os
import subprocess
import sys

from tests.support.shared import ROOT


def python(*arguments, cwd, timeout=120, program=sys.executable, **env):
    settings = {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"}
    return subprocess.run(
        [program, "-W", "error", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | settings | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
