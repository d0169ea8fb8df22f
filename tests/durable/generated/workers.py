"""Runs seeds side by side, with their attempts in processes that may use other checkouts.

More seeds than cores should run at once, since a divergence among concurrent kickoffs is declared
only after a wait of three seconds.
"""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from .checks import Trial


def trials(seeds, checkout=None, earlier=None, jobs=8):
    """Yields each seed's `Trial`, in order. Its first attempts run on `earlier`, if given."""
    with contextlib.ExitStack() as stack:

        def runner(checkout):
            spawn = multiprocessing.get_context("spawn")
            pool = stack.enter_context(ProcessPoolExecutor(jobs, spawn, _load, (checkout,)))
            return functools.partial(_attempt_in, pool)

        run, run_earlier = runner(checkout), earlier and runner(earlier)
        threads = stack.enter_context(ThreadPoolExecutor(jobs))
        yield from threads.map(lambda seed: Trial(seed, run, run_earlier).conduct(), seeds)


def _load(checkout):
    """The library comes from `checkout`, and this package from where it is."""
    logging.disable()
    if checkout:
        sys.path.insert(0, str(checkout))
        importlib.import_module("crewai_py")
        del sys.path[0]


def _attempt_in(pool, *arguments, **keywords):
    return pool.submit(_attempt, *arguments, **keywords).result()


def _attempt(*arguments, **keywords):
    from . import attempts

    return attempts.run(*arguments, **keywords)
