"""What a project's callbacks change of its tasks and agents after the kickoff has begun.

A resume does not call the `before_kickoff` callbacks again. So the texts that they have edited are
kept among the run's inputs, and are then written back. The next kickoff calls the callbacks again,
so it starts from the texts as they were before.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py._util.threads import fork_safe_lock
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.templates import Filled, template_of
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.task import TaskRun

EDITS = "_edits"
"""The name of that input."""

_PROMPT_TEXTS = ("description", "expected_output")
_TEXTS = {"tasks": (*_PROMPT_TEXTS, "output_file"), "agents": ("role", "goal", "backstory")}

_under_way: Counter[int] = Counter()
"""By a crew's id, its kickoffs."""
_counting = fork_safe_lock()


def texts_of(crew: Any) -> Json:
    """By places such as "tasks.0.description". "tasks" itself is their number."""
    values = {place: getattr(owner, name) for place, owner, name in _places(crew)}
    texts = {
        place: x and template_of(x) for place, x in values.items() if isinstance(x, str | None)
    }
    return texts | {"tasks": len(crew.tasks)}


def edits_since(texts: Json, crew: Any) -> Json:
    return {place: text for place, text in texts_of(crew).items() if text != texts.get(place)}


def restore_edits(edits: Json, crew: Any) -> None:
    if (count := edits.get("tasks", len(crew.tasks))) != len(crew.tasks):
        raise ConfigValueError(
            f"A before-kickoff callback left this run with {count} tasks, and is not called "
            f"again. The crew has {len(crew.tasks)}. Give it the run's tasks before the kickoff."
        )
    for place, owner, name in _places(crew):
        if place in edits:
            setattr(owner, name, edits[place])


def note_edits(edits: Json, texts: Json, crew: Any) -> None:
    """For `without_old_edits`. `texts` are from before them."""
    noted = {
        place: (crew._old_edits.get(place, [texts[place]])[0], edits[place])
        for place in edits.keys() & texts.keys()
    }
    crew._old_edits = {**crew._old_edits, **noted}


@contextlib.contextmanager
def without_old_edits(crew: Any) -> Iterator[None]:
    """For a kickoff. Edits stay while another kickoff reads them, or if they were edited since."""
    with _counting:
        if crew._old_edits and not _under_way[id(crew)]:
            now, old, crew._old_edits = texts_of(crew), crew._old_edits, {}
            for place, owner, name in _places(crew):
                if place in old and now.get(place) == old[place][1]:
                    setattr(owner, name, old[place][0])
        _under_way[id(crew)] += 1
    try:
        yield
    finally:
        with _counting:
            _under_way[id(crew)] -= 1
            if not _under_way[id(crew)]:
                del _under_way[id(crew)]


def _places(crew: Any) -> Iterator[tuple[str, Any, str]]:
    for members, names in _TEXTS.items():
        for index, owner in enumerate(getattr(crew, members)):
            yield from ((f"{members}.{index}.{name}", owner, name) for name in names)


def with_later_edits(task: Any, inner: Callable[..., Any] | None) -> Callable[..., Any]:
    """The core's `around` for a task whose texts an earlier task's callback may edit."""
    declared = {name: getattr(task, name) for name in _PROMPT_TEXTS}

    def around(run: TaskRun, prompt: TaskPrompt, answer: Any) -> Any:
        inputs = run.step.context.inputs
        for name, old in declared.items():
            if template_of(new := getattr(task, name)) != template_of(old):
                # What the translation has put after the text stays.
                rest = getattr(prompt, name).strip().removeprefix(Filled.of(old, inputs).strip())
                text = Filled.of(new, inputs) if isinstance(new, Filled) else Filled(new)
                text.template = template_of(old)  # The edit is not for the next kickoff's inputs.
                setattr(task, name, text)
                prompt = changed(prompt, **{name: f"{text}{rest}"})
        return inner(run, prompt, answer) if inner else answer(run, prompt)

    return around
