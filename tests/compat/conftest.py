import os
from unittest import mock

import pytest

from crewai_py.compat import install, keywords

with mock.patch.dict(os.environ, PYTHON_DOTENV_DISABLED="1"):  # Never the developer's own.
    install()


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    """Each test is a new project in a new process, as far as CrewAI's globals go."""
    from crewai.events import crewai_event_bus
    from crewai.hooks import clear_all_hooks

    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path / "storage"))
    for name in ("CREWAI_TOOLS_ALLOW_UNSAFE_PATHS", "CREWAI_TRAINED_AGENTS_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(keywords, "_told", set())
    with crewai_event_bus.scoped_handlers():
        yield
    clear_all_hooks()
