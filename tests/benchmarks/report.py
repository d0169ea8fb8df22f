"""What a report costs: python3 -m tests.benchmarks.report"""

import gc
import tempfile
import time
import timeit
import tracemalloc
from unittest import mock

from crewai_py.journal import SQLiteJournal
from crewai_py.observe import RunReport
from crewai_py.run.history import history_of
from tests.observe import report_runs as runs


def pages():
    with tempfile.TemporaryDirectory() as folder, SQLiteJournal(f"{folder}/runs.db") as journal:
        result = runs.long(journal=journal, run_id="r")
        for name, source in (("result", [result]), ("journal", [journal, "r"])):
            began = time.process_time()
            size = len(RunReport(*source).html.encode())
            took = time.process_time() - began
            print(f"1,000 steps from the {name}: {size / 1000:.0f} KB in {took:.2f} s of CPU")


def keeping():
    with mock.patch("crewai_py.process.crew_run.history_of", wraps=history_of) as spy:
        runs.parallel()
    (step,) = spy.call_args.args
    best = min(timeit.repeat(lambda: history_of(step), number=20, repeat=200)) / 20
    print(f"Keeping 9 model calls and 5 tool calls on a result: {best * 1e6:.0f} µs")
    tracemalloc.start()
    results = [runs.parallel() for _ in range(50)]
    sizes = []
    for _ in range(2):
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
        for result in results:
            result._keep(None)
    print(f"and {(sizes[0] - sizes[1]) / len(results) / 1000:.0f} KB")


if __name__ == "__main__":
    pages()
    keeping()
