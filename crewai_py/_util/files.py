"""Files: writing one so that a crash cannot tear it, and telling which may hold credentials."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from crewai_py._util.lazy import regex


def write_private(path: Path, data: bytes, *, draft: Path | None = None, mode: int = 0o600) -> None:
    """Makes missing folders. A new file has `mode`, less the umask; an old one keeps its own.

    The data goes to `draft` first, which must not exist. By default it has a random name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
        path.write_bytes(data)
        return
    draft = draft or path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


# Programs keep their credentials in hidden files of every name, so only these are let through.
_HARMLESS = """
    .env.example .env.sample .env.template .*ignore .gitattributes .gitkeep .github .gitlab-ci.yml
    .editorconfig .*-version .nvmrc .pre-commit-config.yaml .eslintrc* .prettierrc* .flake8
    .coveragerc .ruff.toml id_*.pub
""".split()  # noqa: SIM905
_SECRET = """
    .* *.env *.pem *.key *.p8 *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx *.tfstate *.tfstate.*
    *.tfvars id_rsa* id_dsa* id_ecdsa* id_ed25519* _netrc kubeconfig credentials credentials.json
    client_secret*.json token.json secrets secrets.json secrets.toml secrets.yaml secrets.yml
    secrets.txt secrets.ini credentials.txt credentials.ini credentials.yaml credentials.yml
    service[-_]account*.json *api_key.txt *api-key.txt *apikey.txt *.env.local *.env.production
    env.local env.production
""".split()  # noqa: SIM905
_BACKUP = regex(r"(?i)(?<=.)(?:\.(?:bak|backup|old|orig|save)|~)$")
_PRIVATE_KEY = regex(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----.{0,200}?[A-Za-z0-9+/]{40}")


def is_secret_path(relative: PurePath, allow: Iterable[str] = ()) -> bool:
    """Whether the name of the file, or of a folder on the way to it, says so."""
    allowed = [*_HARMLESS, *allow]
    names = (part for part in relative.parts if not matches(part, allowed))
    return any(matches(_BACKUP.sub("", name), _SECRET) for name in names)


def holds_private_key(text: str) -> bool:
    """A key file may have any name, as a service account's has."""
    return bool(_PRIVATE_KEY.search(text))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
