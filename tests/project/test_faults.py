"""Faults that users of similar libraries report are numbered, and each has a test in its name."""

import re

from tests.support.shared import ROOT

FAULTS = set(range(1, 38))


def test_every_known_fault_has_a_test():
    sources = "\n".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    tested = set(map(int, re.findall(r"^def test_fault_(\d+)_", sources, re.MULTILINE)))
    assert FAULTS - tested == set()
