import json
import os
import random
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from crewai_py import ConfigError
from crewai_py.compat.dotenv import dotenv_values, load_dotenv
from tests.compat.helpers import crewai_python

TEXT = """# Keys
export A=one two # a note
B = "line\\nbreak # kept"
C='it\\'s $A'
D=${A}/${UNSET_HERE:-other}
E="two
lines"
F=a#b
G=
H
É=ü"""
VALUES = {"A": "one two", "B": "line\nbreak # kept", "C": "it's $A", "D": "one two/other"}
VALUES |= {"E": "two\nlines", "F": "a#b", "G": "", "H": None, "É": "ü"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(encoding, newline):
    Path(".env").write_text(TEXT, encoding=encoding, newline=newline)
    assert dotenv_values() == VALUES


def test_a_variable_that_is_set_stays_unless_overridden():
    Path(".env").write_text("A=file\nB=${A}")
    with mock.patch.dict(os.environ, A="shell"):
        load_dotenv()
        assert (os.environ["A"], os.environ["B"]) == ("shell", "shell")
        load_dotenv(override=True)
        assert (os.environ["A"], os.environ["B"]) == ("file", "file")
    assert load_dotenv("absent") is False


def test_a_bad_line_is_named_but_not_quoted(caplog):
    Path(".env").write_text("A=1\n\nKEY 'sk-secret\nB=2")
    assert dotenv_values() == {"A": "1", "B": "2"}
    assert "line 3 was left out" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"A=\xe9", "not UTF-8"),
        ("A=1".encode("utf-16-le"), "not UTF-8"),
        (b"A=1\n" * 250_001, "over 1,000,000 bytes"),
        (b"A=12\n" + b"A=${A}${A}\n" * 60, "stand for over"),
    ],
    ids=["cp1252", "no mark", "large", "doubling"],
)
def test_what_cannot_be_read_is_refused(data, complaint):
    Path(".env").write_bytes(data)
    with pytest.raises(ConfigError, match=complaint):
        dotenv_values()


def generated(seed):
    """A file, and what it means."""
    chance, lines, meant = random.Random(seed), [], {}
    for number in range(chance.randrange(8)):
        value = "".join(chance.choices("ab =#'\"\\\n$é", k=chance.randrange(8)))
        value = value.rstrip("\\")  # python-dotenv reads on past the quote.
        quote = chance.choice(["'", '"', ""])
        if quote:
            written = value.replace("\\", "\\\\").replace(quote, f"\\{quote}")
        else:
            value = written = "".join(each for each in value if each not in "#'\"\n").strip() or "x"
        before, equals = chance.choice(["", "  ", "export "]), chance.choice(["=", " = "])
        after = chance.choice(["", " ", " # note", "\n", "\n# A=1"])
        lines.append(f"{before}N{number}{equals}{quote}{written}{quote}{after}")
        meant[f"N{number}"] = value
    return "\n".join(lines), meant


def test_generated_files_read_back_and_damaged_ones_never_crash():
    for seed in range(150):
        text, meant = generated(seed)
        Path(".env").write_text(text, encoding="utf-8")
        assert dotenv_values(".env") == meant, text
        Path(".env").write_text(text[seed % 7 :: 2], encoding="utf-8")
        assert all(dotenv_values(".env"))


@pytest.mark.interop
def test_python_dotenv_reads_the_same():
    texts = [TEXT, *(generated(seed)[0] for seed in range(500))]
    for number, text in enumerate(texts):
        Path(str(number)).write_text(text, encoding="utf-8")
    code = (
        "import dotenv, json; print(json.dumps([dotenv.dotenv_values(str(n)) for n in range(501)]))"
    )
    theirs = json.loads(subprocess.check_output([crewai_python(), "-I", "-c", code]))
    assert [dotenv_values(str(number)) for number in range(501)] == theirs
