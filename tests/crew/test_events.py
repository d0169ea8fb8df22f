"""Listeners, progress, verbose output and logs."""

import asyncio
import io
import json
import logging
import os
import subprocess
import sys

import pytest

from crewai_py import Agent, Crew, ModelError, RedactingFilter, Stage, Task, ToolContext
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of, spied_tools
from tests.support.model_server import KEY, error, model_server
from tests.support.shared import ROOT

ADD = ToolCall("add", {"a": 1, "b": 2})


def test_events_follow_the_structure_of_the_run_and_keys_are_paths():
    events = []
    task = {"name": "a/b", "guardrail": lambda output: output.raw == "3"}
    crew_of([ADD, "4", "3"], spied_tools()[0], task=task).kickoff(
        run_id="r", on_event=events.append
    )
    assert [(e.type, e.step) for e in events if not e.type.endswith("_completed")] == [
        ("kickoff_started", ""),
        ("task_started", "/task:a%2Fb#1"),
        ("llm_call_started", "/task:a%2Fb#1/llm_call#1"),
        ("tool_started", "/task:a%2Fb#1/call#1/tool:add#1"),
        ("llm_call_started", "/task:a%2Fb#1/llm_call#2"),
        ("check_started", "/task:a%2Fb#1/check:<lambda>#1"),
        ("guardrail_blocked", "/task:a%2Fb#1"),
        ("llm_call_started", "/task:a%2Fb#1/llm_call#3"),
        ("check_started", "/task:a%2Fb#1/check:<lambda>#2"),
    ]
    ended = next(event for event in events if event.type == "tool_completed")
    assert (ended.run_id, ended.task, ended.agent, ended.tool) == ("r", "a/b", "Clerk", "add")
    assert ended.duration > 0
    assert sum(event.usage.successful_requests for event in events if event.usage) == 3


def test_events_hold_no_body_unless_the_listener_asks():
    def leak(text: str):
        raise ValueError(text)

    plain, full = [], []

    def curious(event):
        full.append(event)

    curious.wants_content = True
    llm = MockLLM(
        [ToolCall("leak", {"text": "BODY"}), ToolCall("BODY"), "BODY", ModelError("BODY")]
    )
    tasks = [Task("{x}"), Task("{x}")]
    agent = Agent("A", llm=llm, tools=[leak])
    Crew([agent], tasks, on_event=[plain.append, curious], fail_fast=False).kickoff({"x": "BODY"})
    assert "BODY" not in repr(plain) + "".join(event.to_json() for event in plain + full)
    assert [e.error for e in plain if e.type.endswith("_failed")] == [
        "ValueError",
        *["ModelError"] * 2,
    ]
    assert next(e for e in full if e.type == "tool_started").content == {
        "arguments": {"text": "BODY"}
    }


def test_a_crashing_listener_is_logged_and_an_async_one_hears_all_in_order(caplog):
    heard, plain = [], []

    async def slow(event):
        await asyncio.sleep(0.001)
        heard.append(event)

    crew = crew_of(["ok", "ok"], on_event=[lambda _: 1 / 0, slow, plain.append])
    assert crew.kickoff().raw == asyncio.run(crew.kickoff_async()).raw == "ok"
    assert heard == plain
    assert "ZeroDivisionError" in caplog.text


def test_progress_counts_the_crews_own_tasks():
    def nested(ctx: ToolContext):
        ctx.warn("Stale data.")
        return Agent("Inner", llm=MockLLM(["x"])).kickoff("Hi")

    seen = []
    stages = [Stage("one", [Task("a")]), Stage("two", [Task("b", condition=lambda _: False)])]
    agent = Agent("A", llm=MockLLM([ToolCall("nested"), "ok"]), tools=[nested])
    result = Crew([agent], stages=stages, on_progress=seen.append).kickoff()
    assert [(p.event.type, p.done, p.total) for p in seen if p.event.agent != "Inner"] == [
        ("stage_started", 0, 2),
        ("task_started", 0, 2),
        ("tool_completed", 0, 2),
        ("task_completed", 1, 2),
        ("stage_completed", 1, 2),
        ("stage_started", 1, 2),
        ("task_skipped", 2, 2),
        ("stage_completed", 2, 2),
    ]
    assert result.warnings == result.tasks_output[0].warnings == ["Stale data."]


def test_verbose_prints_plain_lines_off_a_terminal_and_silence_is_the_default(capsys):
    script = [ADD, ToolCall("add"), "\x1b[2Jthree\nlines"]
    crew_of(script, spied_tools()[0]).kickoff()
    assert capsys.readouterr() == ("", "")
    crew_of(script, spied_tools()[0], verbose=True, agent={"verbose": True}).kickoff()
    lines = capsys.readouterr().err.splitlines()
    assert lines[:3] == [
        "[Task 1] Clerk starts: Do the job.",
        '[Task 1]   add({"a": 1, "b": 2})',
        "[Task 1]   -> 3",
    ]
    assert "add failed" in lines[3]
    assert lines[4].endswith("[2Jthree lines")
    assert "\x1b" not in "".join(lines)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_verbose_shows_a_live_status_on_a_terminal():
    code = """
import asyncio
from crewai_py import Agent
from crewai_py.testing import MockLLM
Agent("Clerk", llm=MockLLM(lambda _: asyncio.sleep(0.4, "done")), verbose=True).kickoff("Hi")
"""
    screen, terminal = os.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([sys.executable, "-c", code], stderr=terminal, cwd=ROOT, env=env, check=True)
    shown = os.read(screen, 10_000).decode()
    os.close(screen), os.close(terminal)
    assert shown.count("Clerk is thinking") >= 2
    assert "\x1b[32m[Task 1] done" in shown.rpartition("thinking")[2]


def logger_into(stream, level, name="test"):
    logger = logging.Logger(name, level)
    logger.addHandler(logging.StreamHandler(stream))
    return logger


def test_records_are_structured_and_bodies_need_debug(caplog):
    with caplog.at_level(logging.INFO, "crewai_py"):
        crew_of(["BODY"]).kickoff(run_id="r")
    assert [record.event["type"] for record in caplog.records][:2] == [
        "kickoff_started",
        "task_started",
    ]
    assert {record.run_id for record in caplog.records} == {"r"}
    assert "BODY" not in caplog.text + json.dumps([record.event for record in caplog.records])
    with caplog.at_level(logging.DEBUG, "crewai_py"):
        crew_of(["BODY"]).kickoff()
    assert "BODY" in caplog.text


def test_an_agents_logger_takes_its_steps_from_the_crews():
    of_crew, of_agent = io.StringIO(), io.StringIO()
    agent = {"logger": logger_into(of_agent, logging.INFO)}
    crew_of(["ok"], agent=agent, logger=logger_into(of_crew, logging.INFO)).kickoff()
    assert of_crew.getvalue().split() == ["kickoff_started", "kickoff_completed"]
    assert "llm_call_completed" in of_agent.getvalue()


def test_the_redacting_filter_masks_keys_and_cuts_nothing():
    stream = io.StringIO()
    logger = logger_into(stream, logging.DEBUG)
    logger.addFilter(RedactingFilter(["hunter2"]))
    secrets = (
        "sk-ab12cd34ef56gh78ij90kl",
        "Bearer xyz",
        "?key=xyz&page=1",
        '"api_key": "xyz"',
        "hunter2",
    )

    def fail(text: str):
        raise OSError(text)

    script = [
        ToolCall("fail", {"text": " ".join(secrets)}),
        "word " * 500 + "internationalisation_done",
    ]
    crew_of(script, [fail], logger=logger).kickoff()
    log = stream.getvalue()
    assert "OSError: [redacted] Bearer [redacted] ?key=[redacted]&page=1" in log
    assert not any(secret in log for secret in ("sk-ab", "xyz", "hunter2"))
    assert "word internationalisation_done" in log


def test_a_key_that_the_server_echoes_reaches_no_log_event_or_error(caplog):
    with model_server([error(401, f"Bad key {KEY}")]) as server, caplog.at_level(logging.DEBUG):
        crew = crew_of(server.llm())
        events = list(crew.kickoff_stream())
    assert events[-1].error == "ModelError"
    assert KEY not in repr(events) + caplog.text + repr(crew) + repr(vars(crew.agents[0]))
