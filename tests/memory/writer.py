"""A process that saves batches for ever, or `count` of them, and reports each."""

import itertools
import sys

from crewai_py import memory

kind, path, name, *count = sys.argv[1:]
if kind == "server":
    from tests.memory.servers import open_store

    store = open_store(path)
else:
    store = getattr(memory, kind)(path)
for turn in range(int(count[0])) if count else itertools.count():
    batch = f"{name}x{turn}"
    entries = [memory.MemoryEntry(f"{batch} {'é' * 3000}", source=batch) for _ in range(3)]
    store.save("s", [*entries, memory.MemoryEntry(batch, source="last")], replace=["last"])
    print(batch, flush=True)
    if turn % 5 == 4:
        store.compact()
