"""What the stores on servers cost: python3 -m tests.benchmarks.memory_servers [ENTRIES]

It starts the servers that `.ci/peers` installs. Times are CPU time, ours and the server's together,
so it needs Linux's /proc.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from crewai_py.memory import Memory, MemoryEntry
from tests.benchmarks.memory import BATCH, DIMENSIONS, chance, text
from tests.memory.servers import SERVERS, new_place, open_store
from tests.support import databases

VECTORS = [[chance.gauss(0, 1) for _ in range(DIMENSIONS)] for _ in range(997)]


def embed(texts):
    return [VECTORS[hash(each) % 997] for each in texts]


def cpu_seconds(pid):
    """Of this process, and of the server with its children."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if str(pid) in (path.parent.name, fields[1]):
                ticks += sum(map(int, fields[11:15]))
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def measure(server, count):
    store = open_store(new_place(server))
    pid = getattr(databases, server.replace("pgvector", "postgres"))().process.pid
    both, plain = Memory(store, embedder=embed), Memory(store)

    def seconds(function, arguments):
        start = cpu_seconds(pid)
        for argument in arguments:
            function(argument)
        return cpu_seconds(pid) - start

    def mean_ms(function, words, times):
        return 1000 * seconds(function, [text(words) for _ in range(times)]) / times

    batches = [[MemoryEntry(text(30)) for _ in range(BATCH)] for _ in range(count // BATCH)]
    print(
        f"{server}: save all {seconds(both.save, batches):.0f} s; "
        f"recall by 6 words {mean_ms(plain.recall, 6, 60):.0f} ms, "
        f"with vectors too {mean_ms(both.recall, 6, 12):.0f} ms; "
        f"remember {mean_ms(both.remember, 30, 60):.0f} ms",
        flush=True,
    )


if __name__ == "__main__":
    for name in SERVERS:
        measure(name, int(sys.argv[1]) if sys.argv[1:] else 10_000)
