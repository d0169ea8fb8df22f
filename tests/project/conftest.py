import pytest

from tests.support.server import refusing_url


@pytest.fixture(autouse=True)
def no_ollama(no_settings_from_the_machine, monkeypatch):
    """An Ollama that the developer has running must not be found."""
    with refusing_url() as url:
        monkeypatch.setenv("OLLAMA_HOST", url)
        yield
