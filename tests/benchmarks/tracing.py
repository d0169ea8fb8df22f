"""What tracing costs a run, whatever the collector does. python3 -m tests.benchmarks.tracing"""

import gc
import logging
import statistics
import time
import tracemalloc

from crewai_py import Agent, BaseLLM, Crew, Task
from crewai_py.llm import Reply
from crewai_py.observe import OTLPExporter
from tests.support.server import STALL, Response, refusing_url, serve

TASKS = 10
SPANS = 1 + 2 * TASKS


class Instant(BaseLLM):
    async def complete(self, request):
        return Reply("Done.")


def crew_with(listener):
    tasks = [Task(f"Job {number}.") for number in range(TASKS)]
    return Crew([Agent("Clerk", llm=Instant())], tasks, on_event=listener)


def microseconds_a_span(listener):
    """Of the whole process's CPU time, so the sender's work counts too."""
    crew, began = crew_with(listener), time.process_time()
    for _ in range(100):
        crew.kickoff()
    if listener:
        listener.flush(0.5)
    return (time.process_time() - began) / 100 / SPANS * 1e6


def main():
    logging.disable()
    with serve(Response()) as up, serve(STALL) as stalled, refusing_url() as down:
        for name, make in {
            "no tracing": lambda: None,
            "JSON": lambda: OTLPExporter(up.url),
            "protobuf": lambda: OTLPExporter(up.url, protocol="http/protobuf"),
            "collector stalled": lambda: OTLPExporter(stalled.url),
            "collector down": lambda: OTLPExporter(down),
        }.items():
            cost = statistics.median(microseconds_a_span(make()) for _ in range(3))
            print(f"{name}: {cost:.0f} µs a step")
        tracemalloc.start()
        exporter = OTLPExporter(stalled.url)
        crew = crew_with(exporter)
        for run in range(1, 1501):
            crew.kickoff()
            if run % 500 == 0:
                stalled.requests.clear()  # The collector's memory is not ours.
                gc.collect()
                held = tracemalloc.get_traced_memory()[0] / 1e6
                print(f"stalled, {run * SPANS} spans: {held:.0f} MB held, {exporter.lost} lost")


if __name__ == "__main__":
    main()
