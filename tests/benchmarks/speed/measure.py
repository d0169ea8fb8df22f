"""Takes one measurement, in a process of its own: measure.py MODULE.JOB WHAT URL COUNT

It imports nothing that the floor does not need, and prints its figures on its last line.
"""

import asyncio
import importlib
import resource
import sys
import time


async def checked(run, number):
    answer = run(number, 7)
    answer = answer if isinstance(answer, str) else await answer
    assert answer == f"The sum is {number + 7}.", answer


async def first(run, _):
    """The time of day, since the clock was started by the process that started this one."""
    await checked(run, 1)
    return [time.time()]


async def in_turn(run, count):
    for number in range(count // 10 + 1):
        await checked(run, number)
    started = time.process_time()
    for number in range(count):
        await checked(run, number)
    return [(time.process_time() - started) / count]


async def at_once(run, count):
    await checked(run, 0)
    started = time.perf_counter()
    await asyncio.gather(*(checked(run, number) for number in range(count)))
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    return [seconds, peak * (1 if sys.platform == "darwin" else 1024)]


async def per_item(run, count):
    await run(count // 10)
    started = time.process_time()
    await run(count)
    return [(time.process_time() - started) / count]


if __name__ == "__main__":
    name, what, url, count = sys.argv[1:]
    module, job = name.split(".")
    run = getattr(importlib.import_module(module), job)(url)
    print("\nfigures", *asyncio.run(globals()[what](run, int(count))))
