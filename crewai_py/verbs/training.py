"""Runs a crew with a person reviewing every answer, and keeps what they say as advice."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from crewai_py._checks import expect
from crewai_py._template import fill
from crewai_py._threads import in_thread
from crewai_py.agent import Agent
from crewai_py.errors import ConfigError
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.process.advice import Advice, read_advice, write_advice
from crewai_py.process.casting import Casting
from crewai_py.process.crew_run import CrewRun
from crewai_py.process.declaration import CrewDeclaration
from crewai_py.run.context import RunContext, call_back
from crewai_py.run.launch import Launch
from crewai_py.run.terminal import ask_on_terminal, has_terminal
from crewai_py.verbs.trials import trials

_writing = threading.Lock()  # Parallel tasks are reviewed side by side.


async def train(
    crew: CrewDeclaration, n_iterations: int, filename: str | os.PathLike[str], launch: Launch
) -> Advice:
    expect(isinstance(filename, str | os.PathLike), "train(filename=)", "a path", filename)
    launches = trials(launch, n_iterations, "train")
    reviewer = launch.options.get("reviewer")
    if not reviewer and not has_terminal():
        raise ConfigError("Training needs a person. Run it on a terminal, or give a reviewer=.")
    if not Path(filename).exists():
        write_advice(filename, {})
    read_advice(filename)  # A file of another kind is refused before the crew comes to rely on it.
    crew.training = filename
    coach = functools.partial(
        _review, Casting(crew).agents, Path(filename), reviewer or ask_on_terminal
    )
    for each in launches:
        coached = dataclasses.replace(each, options=each.options | {"reviewer": coach})
        await CrewRun(Casting(crew, "train"), coached).run()  # Cast anew, with the latest advice.
    return read_advice(filename)


async def _review(
    agents: list[Agent],
    path: Path,
    reviewer: Callable[..., Any],
    pending: Pending,
    context: RunContext[Any],
) -> Any:
    said = await call_back(context._step, "reviewer", reviewer, pending)
    if pending.kind == "review" and isinstance(said, Decision) and said.feedback.strip():
        role = _declared_role(agents, pending.agent, context)
        await in_thread(functools.partial(_add, path, role, said.feedback.strip()))
    return said


def _declared_role(agents: list[Agent], role: str, context: RunContext[Any]) -> str:
    """Advice to the "Bees Researcher" is for the "{topic} Researcher", whatever the topic."""
    for agent in agents:
        with contextlib.suppress(ConfigError):  # The review is a nested crew's, with its inputs.
            if fill(agent.role, context.inputs, "").strip() == role:
                return agent.role.strip()
    return role


def _add(path: Path, role: str, feedback: str) -> None:
    """At once, so that a run which fails later loses nothing that a person has typed."""
    with _writing:
        advice = read_advice(path)
        if feedback not in advice.setdefault(role, []):
            advice[role].append(feedback)
            write_advice(path, advice)
