"""Keeps tests off real models: record a run once and replay it, and forbid any other call."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crewai_py._util.checks import expect, expect_flag
from crewai_py._util.files import write_private
from crewai_py._util.json import Json
from crewai_py._util.text import encoding_of
from crewai_py.agent import Agent
from crewai_py.errors import ConfigError, JournalError
from crewai_py.journal.chain import from_lines, to_lines
from crewai_py.journal.files import whole_export
from crewai_py.llm.base import FORBID_VARIABLE
from crewai_py.run.replay import MemoryLog
from crewai_py.run.start import loaded_inputs

_RERECORD_VARIABLE = "CREWAI_PY_RERECORD"

_AnyPath = str | os.PathLike[str]


def record(
    crew: Any, path: _AnyPath, inputs: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """Kick off a crew or a flow for real, and if that succeeds, write the run to `path`."""
    _check(crew, "record()")
    log = MemoryLog()
    options.setdefault("run_id", Path(path).stem)
    result = crew.kickoff(inputs, journal=log, **options)
    write_private(Path(path), to_lines(options["run_id"], log.entries).encode())
    return result


def replay(crew: Any, path: _AnyPath, *, rerecord: bool | None = None, **options: Any) -> Any:
    """Run today's code against a recording or an exported run, and return its output.

    No model or tool is called and nothing is published; guardrails, conditions and flow steps do
    run. Raises `RunDiverged` at the first difference. With `rerecord`, or by default when the
    variable CREWAI_PY_RERECORD is 1, it records the run again instead, with the same inputs.
    """
    _check(crew, "replay()")
    expect_flag(rerecord, "replay(rerecord=)", optional=True)
    run_id, entries = _read(Path(path))
    header = entries[0]
    inputs = options.pop("inputs", None) or loaded_inputs(header["inputs"])
    options = {"run_id": run_id, "owner": header["owner"], **options}
    if rerecord is None:  # It spends money and replaces the file, so only a clear yes counts.
        rerecord = os.environ.get(_RERECORD_VARIABLE, "").strip().lower() in (
            "1",
            "true",
            "yes",
            "on",
        )
    if rerecord:
        with allow_real_models():
            return record(crew, path, inputs, **options)
    return crew.kickoff(inputs, journal=MemoryLog(entries), **options)


def _check(crew: Any, where: str) -> None:
    ok = hasattr(crew, "kickoff") and not isinstance(crew, Agent | type)
    expect(ok, where, "a Crew or an instance of a Flow", crew)


def _read(path: Path) -> tuple[str, list[Json]]:
    try:
        data = path.read_bytes()
        run_id, entries = from_lines(whole_export(data.decode(encoding_of(data))))
    except FileNotFoundError:
        raise ConfigError(
            f"There is no recording at {str(path)!r}. Make it with record(crew, path, inputs=...)."
        ) from None
    except (OSError, UnicodeError, JournalError) as error:
        raise JournalError(f"Cannot read the recording {str(path)!r}: {error}") from None
    if entries[0]["type"] != "run":
        raise JournalError(f"The recording {str(path)!r} has lost its first line. Record it again.")
    return run_id, entries


class _RealModelSwitch(contextlib.AbstractContextManager[None]):
    """Takes effect at once. At the end of a `with` block, it puts the setting back."""

    def __init__(self, value: str) -> None:
        self._before = os.environ.get(FORBID_VARIABLE, "")
        os.environ[FORBID_VARIABLE] = value  # A variable, so that child processes inherit it.

    def __exit__(self, *error: Any) -> None:
        os.environ[FORBID_VARIABLE] = self._before


def forbid_real_models() -> contextlib.AbstractContextManager[None]:
    """Make every request to a provider fail the test. Call it in `conftest.py`, or use `with`."""
    return _RealModelSwitch("1")


def allow_real_models() -> contextlib.AbstractContextManager[None]:
    """Lift `forbid_real_models`, usually for one `with` block."""
    return _RealModelSwitch("")
