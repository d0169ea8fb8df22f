"""Takes one measurement, in a process of its own: measure.py MODULE.JOB WHAT URL [COUNT...]

It imports nothing that the floor does not need, and prints its figures on its last line.
"""

import asyncio
import importlib
import json
import resource
import sys
import time


async def checked(run, number):
    answer = run(number, 7)
    answer = answer if isinstance(answer, str) else await answer
    assert answer == f"The sum is {number + 7}.", answer


async def first(run):
    """The time of day, since the clock was started by the process that started this one."""
    await checked(run, 1)
    return time.time()


async def in_turn(run, count):
    for number in range(count // 10 + 1):
        await checked(run, number)
    started = time.process_time()
    for number in range(count):
        await checked(run, number)
    return (time.process_time() - started) / count


async def at_once(run, count):
    await checked(run, 0)
    started = time.perf_counter()
    await asyncio.gather(*(checked(run, number) for number in range(count)))
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


async def per_item(run, size, times):
    await run(size * times // 100 + 1)
    started = time.process_time()
    for _ in range(times):
        await run(size)
    return (time.process_time() - started) / (size * times)


async def shares_in_turn(run, count):
    await checked(run, 0)
    return await importlib.import_module("shares").shares_of(in_turn(run, count))


async def shares_at_once(run, count):
    await checked(run, 0)
    return await importlib.import_module("shares").shares_of(at_once(run, count))


if __name__ == "__main__":
    name, what, url, *counts = sys.argv[1:]
    module, job = name.split(".")
    run = getattr(importlib.import_module(module), job)(url)
    print("\nfigures", json.dumps(asyncio.run(globals()[what](run, *map(int, counts)))))
