"""One warm run with one tool call stays small. These counts need no clock."""

import json

import pytest

from tests.project.programs import python

MOST = {
    "files that execute": 30,
    "calls": 500,
    "coroutines": 14,
    "modules loaded": 55,
    "lines loaded": 14_600,
}


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    done = python("-m", "tests.benchmarks.speed.counts", cwd=tmp_path_factory.mktemp("counts"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("what", MOST)
def test_a_plain_run_touches_little_of_the_library(what, counts):
    assert MOST[what] // 2 < counts[what] <= MOST[what]
