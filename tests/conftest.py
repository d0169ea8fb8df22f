import gc
import os
import re
import signal

import pytest

MODEL_SETTINGS = re.compile(
    r".*_(API_KEY|BASE_URL|API_BASE|PROXY)|(OPENAI|OLLAMA|AZURE|ANTHROPIC|XAI|GOOGLE|WIKIMEDIA)_.*"
    r"|(AWS|SNOWFLAKE|AGENTFIELD)_.*|AGENT_CALLBACK_URL"
    r"|MODEL|MODEL_NAME|BASE_URL|API_BASE",
    re.IGNORECASE,
)


@pytest.fixture(autouse=True)
def no_settings_from_the_machine(monkeypatch):
    """No test may find the developer's keys, models or proxies."""
    for name in list(os.environ):
        if MODEL_SETTINGS.fullmatch(name):
            monkeypatch.delenv(name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not any(item.get_closest_marker(mark) for mark in ("live", "docker")):
        _forbid_skipping_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _forbid_skipping_in_ci(report)
    return report


def _forbid_skipping_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI must provide what this test needs: {report.longrepr}"


def pytest_configure():
    """Keep two settings from the processes that tests start."""
    # With this one, each of them would compile the whole library again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # A shell's background job ignores Ctrl-C, and so would the children that are sent it.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or every full collection of garbage would visit thousands of tests, now and as they run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
