"""Skills in the Agent Skills format (agentskills.io): folders of instructions, read on demand.

Only the fields that we use are parsed, each on its own, so that a fault in another field of the
front matter does not keep a skill from loading. Nothing in a skill is ever run.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from crewai_py._util.checks import as_list, expect, suggestion
from crewai_py._util.text import excerpt
from crewai_py._util.yaml import YamlError, parse_yaml, read_text
from crewai_py.errors import ConfigError, ToolError
from crewai_py.tools.base import Tool
from crewai_py.tools.builtin.base import BuiltinTool
from crewai_py.tools.builtin.files import FileReadTool
from crewai_py.tools.builtin.walk import Walk, is_folder, is_generated

_MAX_FOLDERS, _MAX_LISTED = 10_000, 200
_MAX_NAME, _MAX_DESCRIPTION = 256, 4096  # Four times what the format allows.

_FILE_NAMES = ("SKILL.md", "skill.md")
_SCRIPT = re.compile(r"^scripts/|\.(?:py|sh|bash|[cm]?js|ts|rb|pl|ps1)$")
_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(?!//)""", re.MULTILINE)
_SPACE = re.compile(r"[\s\0-\x1f]+")
_EXAMPLE = "'---', 'name: ...', 'description: ...' and '---'"


class _Skill(NamedTuple):
    name: str
    description: str
    file: Path
    instructions: str
    is_for_models: bool


class Skills:
    """`sources` are paths: a skill's folder, its SKILL.md, or a folder of skills.

    Where two sources have a skill of one name, the earlier source's is used.
    """

    def __init__(self, sources: Iterable[str | os.PathLike[str]]) -> None:
        found: dict[str, _Skill] = {}
        for source in as_list(sources, "Agent(skills=)"):
            is_path = isinstance(source, str | os.PathLike) and source != ""
            expect(is_path, "Agent(skills=)", "the paths of folders", source)
            for skill in skills_in(Path(source).expanduser()):
                if (first := found.setdefault(skill.name, skill)).file != skill.file:
                    logger = logging.getLogger("crewai_py")
                    logger.warning("The skill %s is used in place of %s.", first.file, skill.file)
        offered = {name: skill for name, skill in found.items() if skill.is_for_models}
        self.catalog = "\n".join(f"- {each.name}: {each.description}" for each in offered.values())
        """One line for each skill: its name, and when to use it."""
        self.tools: list[Tool] = [_LoadTool(offered), _ReadTool(offered)] if offered else []


# Finding and reading skills


def skills_in(source: Path) -> Iterable[_Skill]:
    if not os.path.lexists(source):
        raise ConfigError(f"There is no skill at {source.absolute()}. Check the path.")
    if source.is_file() and source.name not in _FILE_NAMES:
        raise ConfigError(f"{source} is not a skill. Give a folder that holds a SKILL.md.")
    files = [source.parent.resolve() / source.name] if source.is_file() else _skill_files(source)
    skills: dict[str, _Skill] = {}
    for skill in map(read_skill, files):
        if (first := skills.setdefault(skill.name, skill)) is not skill:
            raise ConfigError(
                f"{first.file} and {skill.file} are both named {skill.name!r}. A model picks a "
                "skill by its name, so rename one, or give the folder of the one that you want."
            )
    if not skills:
        raise ConfigError(
            f"There is no SKILL.md in {source.absolute()} or below it. "
            "Give a skill's folder, or a folder of skills."
        )
    return skills.values()


def _skill_files(source: Path) -> Iterator[Path]:
    """Links to folders are followed, since that is how installers share one skill."""
    waiting, seen = [source], set[Path]()
    while waiting:
        if (folder := Path(os.path.realpath(waiting.pop()))) in seen:
            continue
        seen.add(folder)
        if len(seen) > _MAX_FOLDERS:
            raise ConfigError(f"{source} has over {_MAX_FOLDERS:,} folders. Give a narrower one.")
        try:
            names = sorted((each.name for each in folder.iterdir()), reverse=True)
        except OSError as error:
            raise ConfigError(f"{folder} cannot be searched for skills: {error}") from error
        if name := next((name for name in _FILE_NAMES if name in names), None):
            yield folder / name
        else:
            inside = (folder / name for name in names)
            waiting += [each for each in inside if is_folder(each) and not is_generated(each)]


def read_skill(file: Path) -> _Skill:
    if not file.is_file():
        raise ConfigError(f"{file} is not an ordinary file. If it is a link, check where it leads.")
    return parse_skill(read_text(file, "Move details to other files."), file)


def parse_skill(text: str, file: Path) -> _Skill:
    before, *parts = _FENCE.split(text, maxsplit=2)
    if before.strip() or not parts:
        raise ConfigError(f"{file} has no front matter. Start it with the lines {_EXAMPLE}.")
    if len(parts) == 1:
        raise ConfigError(f"{file} has front matter that never ends. Add a line '---' below it.")
    _, *pieces = _KEY.split(textwrap.dedent(parts[0]))
    written = dict(zip(pieces[::2], pieces[1::2], strict=True))

    def field(key: str) -> str:
        return _SPACE.sub(" ", _value(written.get(key, ""))).strip()

    name, description = field("name") or file.parent.name, field("description")
    if not description:
        raise ConfigError(
            f"{file} has no description, by which a model would choose it. Add a line "
            "'description: ...' to its front matter, with what it does and when to use it."
        )
    if len(name) > _MAX_NAME:
        raise ConfigError(f"{file} has a name of over {_MAX_NAME} characters. Shorten it.")
    instructions = parts[1].strip() or description
    if needs := field("compatibility"):
        instructions += f"\n\n[Compatibility: {needs}]"
    is_for_models = field("disable-model-invocation").lower().split()[:1] != ["true"]
    return _Skill(name, excerpt(description, _MAX_DESCRIPTION), file, instructions, is_for_models)


def _value(written: str) -> str:
    """The text after a key. If YAML makes no text of it, as with a colon in it, it stands as is."""
    with contextlib.suppress(YamlError):
        value = parse_yaml(f"key: {written}")["key"]
        if isinstance(value, str | None):
            return value or ""
    text = re.sub(r"^[|>][-+]?\s", "", re.sub(r"(?m)^#.*", "", written).strip())
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


# The model's tools


class _SkillTool(BuiltinTool):
    def __init__(self, skills: Mapping[str, _Skill]) -> None:
        super().__init__()
        self._skills = skills

    def _find(self, name: str) -> _Skill:
        alike = (skill for skill in self._skills.values() if skill.name.lower() == name.lower())
        if skill := self._skills.get(name) or next(alike, None):
            return skill
        hint = excerpt(suggestion(name[:_MAX_NAME], self._skills), 1000)
        raise ToolError(f"There is no skill {name[:100]!r}. {hint}")


class _LoadTool(_SkillTool):
    name = "load_skill"
    _keeps_result = True

    def run(self, skill: str) -> str:
        """Get a skill's instructions. Do this before you start on work that the skill is for.

        Args:
            skill: The skill's name.
        """
        found = self._find(skill)
        folder, parts = found.file.parent, [found.instructions]
        walk = Walk(folder)
        files = (each for each in walk.descendants(folder) if each != found.file and each.is_file())
        names = [walk.name(each) for each in itertools.islice(files, _MAX_LISTED + 1)]
        if names:
            listed = "\n".join(names[:_MAX_LISTED])
            more = f"\n[Cut at {_MAX_LISTED} files.]" if len(names) > _MAX_LISTED else ""
            parts.append(f"[The skill's files, for {_ReadTool.name}:]\n{listed}{more}")
        # The path tells of the user's machine, so it is given only where a command may need it.
        if any(map(_SCRIPT.search, names)):
            parts.append(f"[If you have a tool that runs scripts, these paths start at {folder}]")
        return "\n\n".join(parts)


class _ReadTool(_SkillTool):
    name = "read_skill_file"

    def run(self, skill: str, path: str, start_line: int = 1) -> str:
        """Read one of a skill's files.

        Args:
            skill: The skill's name.
            path: The file's path within the skill, such as references/forms.md.
            start_line: The first line to read.
        """
        return _FolderReader(self._find(skill).file.parent).run(path, start_line)


class _FolderReader(FileReadTool):
    """Its refusals offer no settings, since a skill's reader has none."""

    def _advice(self, setting: str) -> str:
        return ""
