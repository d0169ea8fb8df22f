"""What a project keeps on disk unasked: its folder, its last kickoff and its training file."""

from __future__ import annotations

import json
import logging
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py._util.checks import suggestion
from crewai_py._util.files import write_private
from crewai_py._util.json import Json
from crewai_py.compat.keywords import warn_once
from crewai_py.compat.outputs import TaskOutput
from crewai_py.errors import ConfigError
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.schema import Shape
from crewai_py.task import Task as CoreTask

TRAINING_FILE = "trained_agents_data.pkl"
_EMPTY_PICKLE = 8  # Bytes. Older CrewAI left an empty one in every project.


_KICKOFF_VERSION = 1


def storage_path() -> Path:
    """`CREWAI_STORAGE_DIR` is a folder, or the name of one among the user's data."""
    here = Path.cwd()
    # Two projects in folders of one name must not share their memory.
    name = os.environ.get("CREWAI_STORAGE_DIR") or f"{here.name}-{zlib.crc32(bytes(here)):08x}"
    return _user_data() / "crewai_py" / name


def db_storage_path() -> str:
    storage_path().mkdir(0o700, parents=True, exist_ok=True)
    return str(storage_path())


def _user_data() -> Path:
    variable, folder = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_DATA_HOME", "~/Library/Application Support"),
    }.get(sys.platform, ("XDG_DATA_HOME", "~/.local/share"))
    return Path(os.path.expanduser(os.environ.get(variable) or folder))  # noqa: PTH111 - No error.


def save_kickoff(
    crew: Any, inputs: Mapping[str, Any], outputs: Iterable[tuple[Any, CoreTaskOutput | None]]
) -> None:
    """Keep what `replay` needs. A failure is only logged, as most kickoffs are never replayed."""
    tasks = []
    for task, output in outputs:
        tasks.append({"id": str(getattr(task, "id", "")), "name": task.name})
        if output is not None:
            tasks[-1] |= {"raw": output.raw, "agent": output.agent}
    try:
        text = json.dumps(
            {"version": _KICKOFF_VERSION, "inputs": inputs, "tasks": tasks}, default=str
        )
        write_private(_kickoff_path(crew), text.encode())
    except (OSError, TypeError, ValueError) as error:
        logging.getLogger("crewai_py").info("This kickoff cannot be replayed: %r", error)


def load_kickoff(crew: Any, task_id: Any) -> tuple[Json, dict[CoreTask, str]]:
    """The inputs, and the answers of the tasks before that one, which get their `output` back."""
    inputs, stored = _read_kickoff(_kickoff_path(crew))
    done = {}
    for number, task in enumerate(crew.tasks[: _position(crew.tasks, stored, task_id)]):
        was = stored[number] if number < len(stored) else {}
        if was.get("name") != task.name or "raw" not in was:
            raise ConfigError(f"The last kickoff has no answer to {task!r}. Replay from there.")
        done[task], task.output = was["raw"], _restored(task, was)
    return inputs, done


def forget_kickoff(crew: Any) -> None:
    _kickoff_path(crew).unlink(missing_ok=True)


def _kickoff_path(crew: Any) -> Path:
    return storage_path() / f"kickoff-{zlib.crc32(os.fsencode(crew.name or '')):08x}.json"


def _read_kickoff(path: Path) -> tuple[Json, list[Json]]:
    try:
        data = json.loads(path.read_bytes())
        if data["version"] == _KICKOFF_VERSION:
            return dict(data["inputs"]), [dict(each) for each in data["tasks"]]
        cause = "was written by a newer crewai_py"
    except FileNotFoundError:
        cause = "does not exist"
    except (OSError, ValueError, LookupError, TypeError):
        cause = "cannot be read"
    raise ConfigError(f"There is nothing to replay, as {path} {cause}. Kick the crew off first.")


def _position(tasks: Sequence[CoreTask], stored: list[Json], task_id: Any) -> int:
    names = [task.name or f"Task {number}" for number, task in enumerate(tasks, 1)]
    ids = [each.get("id") for each in stored[: len(tasks)]]
    wanted = task_id if isinstance(task_id, CoreTask) else str(task_id)
    for known in (list(tasks), names, ids):
        if wanted in known:
            return [*known].index(wanted)
    hint = suggestion(str(task_id), names)
    raise ConfigError(f"The crew has no task {task_id!r}. Give its name. {hint}")


def _restored(task: CoreTask, was: Json) -> TaskOutput:
    kind = task.output_pydantic or task.output_json or task.output_type
    value = Shape(kind).load(json.loads(was["raw"])) if kind and was["raw"] else None
    given = {"name": task.name or "", "description": task.description, "agent": was["agent"]}
    output = CoreTaskOutput(raw=was["raw"], value=value, **given)
    return TaskOutput.of(output, as_json=task.output_json is not None)


def training_path(filename: str | os.PathLike[str]) -> Path:
    """The names of CrewAI's training files end in `.pkl`. Ours are JSON, and stand beside them."""
    path = Path(filename)
    if path.suffix == ".json":
        return path
    return path.with_name(f"{path.name.removesuffix('.pkl')}.json")


def training_of(crew: Any) -> str | os.PathLike[str] | None:
    """The file whose advice this crew's agents follow, if there is one."""
    named = (
        crew.trained_agents_file or os.environ.get("CREWAI_TRAINED_AGENTS_FILE") or TRAINING_FILE
    )
    if crew.training or training_path(named).is_file():
        return crew.training or training_path(named)
    if Path(named).is_file() and Path(named).stat().st_size > _EMPTY_PICKLE:
        warn_once(f"{named} is a pickle, which is not safe to load. Call crew.train() again.")
    return None
