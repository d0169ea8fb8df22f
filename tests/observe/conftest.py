import os

import pytest


@pytest.fixture(autouse=True)
def no_otel_settings_from_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
