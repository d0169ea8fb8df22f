import os
import re
from pathlib import Path

import pytest

from tests.project.programs import python


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the benchmark needs the resource module")
def test_the_benchmark_still_runs_and_prints_the_table_of_the_manual(tmp_path):
    options = ["--runs", "10", "--rounds", "1", "--only", "journal", "tasks", "tokens"]
    done = python("-m", "tests.benchmarks.speed", *options, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    titles = re.findall(r"^\| (\w[^|]*) \|(?: [\d.]+ [^|]+\|){4}$", done.stdout, re.MULTILINE)
    assert titles == ["Floor", "crewai_py, SQLite journal"]
    manual = (Path(__file__).parents[3] / "docs/performance.md").read_text(encoding="utf-8")
    assert all(f"\n| {title} | " in manual for title in titles)
    assert done.stdout.count("µs of CPU") == 2
