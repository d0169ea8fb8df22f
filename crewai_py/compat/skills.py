"""CrewAI's `Skill` objects, and the core's keywords for a `skills=`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewai_py._util.checks import as_list, expect
from crewai_py.compat.keywords import warn_once
from crewai_py.errors import ConfigError
from crewai_py.tools.skills import parse_skill, read_skill, skills_in


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    path: Path
    instructions: str | None = None
    """Once it is activated. The agent is then told them at once, and need not load them."""


def discover_skills(search_path: str | os.PathLike[str], source: Any = None) -> list[Skill]:
    """Those in the folders directly below it. One that is not valid is left out, with a warning."""
    if not Path(search_path).is_dir():
        raise FileNotFoundError(f"There is no folder of skills at {search_path}. Check the path.")
    skills = []
    for file in sorted(Path(search_path).glob("*/SKILL.md")):
        try:
            read = read_skill(file)
            if read.name != file.parent.name:
                raise ConfigError(f"{file} is named {read.name!r}. Name it after its folder.")
            skills.append(Skill(read.name, read.description, file.parent))
        except ConfigError as error:
            warn_once(f"A skill is left out. {error}")
    return skills


def activate_skill(skill: Skill, source: Any = None) -> Skill:
    if skill.instructions is not None:
        return skill
    return dataclasses.replace(skill, instructions=read_skill(skill.path / "SKILL.md").instructions)


def load_skill(skill: Any, source: Any = None, *, activate: bool = True) -> list[Skill]:
    """From a folder, the text of a SKILL.md, or "@org/name" for one that is in ./skills."""
    if isinstance(skill, Skill):
        return [skill]
    expect(isinstance(skill, str | os.PathLike), "skills=", "paths or Skill objects", skill)
    if isinstance(skill, str) and skill.lstrip().startswith("---"):
        read = parse_skill(skill, Path("an inline skill"))
        return [Skill(read.name, read.description, Path(), read.instructions)]
    if isinstance(skill, str) and skill.startswith("@"):
        skill = Path("skills", skill.rpartition("/")[2].partition("@")[0])
        if not skill.is_dir():
            raise ConfigError(
                f"Nothing is fetched from CrewAI's registry. Put the skill in {skill}."
            )
    found = [Skill(x.name, x.description, x.file.parent) for x in skills_in(Path(skill))]
    return [*map(activate_skill, found)] if activate else found


def load_skills(skills: Iterable[Any], source: Any = None, *, activate: bool = True) -> list[Skill]:
    """Of two with one name, the first."""
    loaded: dict[str, Skill] = {}
    for given in skills:
        for skill in load_skill(given, activate=activate):
            loaded.setdefault(skill.name, skill)
    return list(loaded.values())


def core_skills(*given: Any) -> tuple[list[Path], str]:
    """The folders of those that the model loads when it needs them, and the others' text."""
    entries = [each for group in given for each in as_list(group, "skills=")]
    # Older projects list what an agent is good at under this name.
    words = [x for x in entries if isinstance(x, str) and not _names_a_skill(x)]
    if words:
        warn_once(f"skills= takes folders, and there is no {words[0]!r}. It is left out.")
    skills = load_skills((each for each in entries if each not in words), activate=False)
    told = (f"Skill {x.name}: {x.description}\n{x.instructions}" for x in skills if x.instructions)
    return [x.path for x in skills if x.instructions is None], "\n\n".join(told)


def _names_a_skill(text: str) -> bool:
    return text.lstrip().startswith(("---", "@", ".", "/", "~")) or os.path.exists(text)  # noqa: PTH110
