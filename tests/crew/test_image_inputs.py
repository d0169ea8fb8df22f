"""An input may name a picture, but not another folder or host."""

from pathlib import Path

import pytest

from crewai_py import Agent, ConfigError, Crew, Task
from crewai_py.testing import MockLLM

DATA_URL = "data:image/gif;base64,R0lGODlh"


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("uploads/may/cat.gif", "private/passport.gif"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(b"GIF89a" + Path(name).stem.encode())


def shown(template, value):
    llm = MockLLM(["A picture."])
    Crew([Agent("Viewer", llm=llm)], [Task("Look.", images=[template])]).kickoff({"x": value})
    [image] = llm.requests[0].messages[-1].images
    return image.url or image.data[6:].decode()


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("uploads/{x}.gif", "../private/passport"),
        ("uploads/{x}.gif", "..\\private\\passport"),
        ("{x}.gif", "https://other.example/a"),
        ("{x}", "ABSOLUTE"),
        ("https://cdn.example/public/{x}.png", "../private/a"),
        ("https://cdn.example/public/{x}.png", "%2e%2E/private/a"),
        ("https://cdn.example{x}", ".other.example/a.png"),
        ("https://cdn.example{x}", "@other.example/a.png"),
        ("https://{x}.cdn.example/a.png", "other.example/"),
        ("https://{x}.cdn.example/a.png", "other.example\\"),
    ],
)
def test_an_input_cannot_lead_elsewhere(template, value):
    value = value.replace("ABSOLUTE", str(Path("private/passport.gif").resolve()))
    with pytest.raises(ConfigError, match=r"would leave|Cannot read the image"):
        shown(template, value)


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("uploads/{x}.gif", "may/cat", "cat"),
        ("uploads/{x}", Path("../private/passport.gif"), "passport"),
        ("{x}", "uploads/may/cat.gif", "cat"),
        ("{x}", "https://any.example/a.png", "https://any.example/a.png"),
        ("{x}", DATA_URL, ""),
        ("data:image/gif;base64,{x}", "R0lGODlh", ""),
        ("https://cdn.example{x}", "/a/b.png?w=2", "https://cdn.example/a/b.png?w=2"),
        ("https://{x}.cdn.example/a.png", "eu-1", "https://eu-1.cdn.example/a.png"),
    ],
)
def test_an_input_can_name_a_picture(template, value, expected):
    assert shown(template, value) == expected
