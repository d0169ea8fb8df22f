"""What the stores on servers cost: python3 -m tests.benchmarks.memory_servers [ENTRIES]

It starts the servers that `.ci/peers` installs. Times are by the clock, to count the server's too.
"""

import statistics
import sys
import time

from crewai_py.memory import Memory, MemoryEntry
from tests.benchmarks.memory import BATCH, DIMENSIONS, chance, text
from tests.memory.servers import SERVERS, new_place, open_store

VECTORS = [[chance.gauss(0, 1) for _ in range(DIMENSIONS)] for _ in range(997)]


def embed(texts):
    return [VECTORS[hash(each) % 997] for each in texts]


def seconds(function, argument):
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def median_ms(function, words):
    return 1000 * statistics.median(seconds(function, text(words)) for _ in range(9))


def measure(server, count):
    store = open_store(new_place(server))
    both, plain = Memory(store, embedder=embed), Memory(store)
    batches = ([MemoryEntry(text(30)) for _ in range(BATCH)] for _ in range(count // BATCH))
    print(
        f"{server}: save all {sum(seconds(both.save, batch) for batch in batches):.0f} s; "
        f"recall by 6 words {median_ms(plain.recall, 6):.0f} ms, "
        f"with vectors too {median_ms(both.recall, 6):.0f} ms; "
        f"remember {median_ms(both.remember, 30):.0f} ms",
        flush=True,
    )


if __name__ == "__main__":
    for name in SERVERS:
        measure(name, int(sys.argv[1]) if sys.argv[1:] else 10_000)
