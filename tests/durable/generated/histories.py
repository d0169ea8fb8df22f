"""What happens to a run: a list of attempts, each with its code and its mishap, and their ends."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from . import edits
from .programs import Job, Kickoffs, parts_of


class Version(NamedTuple):
    """The code that an attempt runs."""

    edits: tuple = ()
    stamp: int = 0
    """The value in stamped inputs."""


class Attempt(NamedTuple):
    version: Version = Version()
    stop: tuple[str, int] | None = None
    """The worker dies when it passes this kind of point for this time."""
    outage: tuple[str, int] | None = None
    """The model fails in this job, once the job has had this many replies."""
    decides: str = "all"
    """Which requests the person then decides: "all", "one" or "none"."""
    insists: bool = False
    """The person has a call in doubt run again, even if it did its work."""

    def __str__(self):
        given = self._asdict() | self.version._asdict() | {"version": Version()}
        defaults = self._field_defaults | Version._field_defaults
        return ", ".join(f"{k}={v}" for k, v in given.items() if v != defaults[k]) or "as written"


class Effect(NamedTuple):
    id: str
    case: str
    owner: str | None
    kind: str = "tool"
    """Or "idempotent" or "callback"."""
    key: str = ""
    """Its idempotency key."""
    place: str = ""
    """Its run and step, by which a person looks up a call in doubt."""

    @property
    def identity(self):
        return self[:3]


@dataclass
class Outcome:
    """What was noted of an attempt, outside the journal."""

    ending: str = ""
    """One of "finished", "paused", "stopped", "diverged", "failed" and "hung"."""
    detail: str = ""
    results: dict = field(default_factory=dict)
    """By case: the run's, or those of a batch's finished rows."""
    effects: list[Effect] = field(default_factory=list)
    insisted: list[Effect] = field(default_factory=list)
    answers: list[tuple] = field(default_factory=list)
    """The owner, the case and the answer of each nested kickoff."""
    points: dict[str, int] = field(default_factory=dict)
    """How often it passed each kind of point."""
    had_outage: bool = False


THEMES = [
    [],
    [edits.OF_AGENTS],
    [edits.OF_AGENTS],
    [edits.OF_ORDER],
    [edits.OF_ORDER, edits.OF_AGENTS],
    [edits.OF_STRUCTURE],
    [edits.OF_STRUCTURE],
    [edits.OF_STRUCTURE],
    [edits.OF_STRUCTURE, edits.OF_ORDER, edits.OF_AGENTS],
]
"""A history draws its edits from one of these, so that many have none that may diverge."""
MOST_EDITS = 3


def generate(seed, program, points, unedited=1):
    """`points` are those of an unbroken run. The first `unedited` attempts have no edit."""
    rng = random.Random(f"history {seed}")
    can_reorder = edits.choose(rng, program, edits.OF_ORDER)
    themes = [each for each in THEMES if can_reorder or edits.OF_ORDER not in each]
    # A change of order is the likeliest to do harm where the kickoffs are in sequence.
    in_sequence = any(k.way == "sequence" and k.cases[1:] for k in parts_of(program, Kickoffs))
    theme = rng.choice(themes + [[edits.OF_ORDER]] * (4 if in_sequence else 0))
    current, made, history = (), [], []
    for number in range(unedited + rng.randint(1, 3)):
        if theme and number >= unedited:
            current = _next_edits(rng, program, theme, current, made)
        is_stamped = any(edit.kind == "stamp the inputs" for edit in current)
        attempt = Attempt(
            Version(current, number if is_stamped else 0),
            decides=rng.choice(["all", "all", "one", "none"]),
            insists=rng.random() < 0.1,
        )
        history.append(attempt._replace(**_mishap(rng, program, points, is_first=not number)))
    return history


def _next_edits(rng, program, theme, current, made):
    """More edits, the same again, or one of them rolled back."""
    if current and rng.random() < 0.6:
        undone = rng.choice([None, *current])
        return tuple(edit for edit in current if edit != undone)
    for _ in range(rng.choice([1, 1, 2])):
        edit = edits.choose(rng, program, rng.choice(theme))
        if edit and edit not in made and len(made) < MOST_EDITS:
            made.append(edit)
            current += (edit,)
    return current


def _mishap(rng, program, points, is_first):
    draw = rng.random()
    if draw < 0.15:
        job = rng.choice(parts_of(program, Job))
        return {"outage": (job.id, rng.randint(0, len(job.actions)))}
    if draw < (0.9 if is_first else 0.65):
        point = rng.choice(sorted(points))
        # A resume has less left to do.
        return {
            "stop": (point, rng.randint(1, points[point] if is_first else points[point] // 2 + 1))
        }
    return {}
