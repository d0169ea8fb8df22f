"""Masks credentials in what the developer reads: errors, logs and the journal.

No pattern finds every secret, so this is not what protects them from a model or a caller:
`errors.public_message` is.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from crewai_py._util.lazy import regex

MASK = "[redacted]"

_CREDENTIAL = regex(
    r"""
      (?P<url> ://[^\s/:@]{0,256}: ) (?!\d+/) \S{1,256} (?=@)
    | (?P<scheme> \b(?:bearer | authorization ["']? :\s? ["']? (?:basic|token)) \s+ ) [\w+/=.~-]{8,}
    | (?P<name> (?: (?:api|access|account|private|secret)[_-]?key | token | secret | passw(?:or)?d
                  | \bpwd ) ["']? (?: = | :\s? | \s=\s(?=["']) )
              | [?&](?:key|sig|signature)= )
      (?: "[^"\n]{1,256}" | '[^'\n]{1,256}' | (?![.)\[]) [^\s&;"',}]+ )
    | (?-i: \b(?: [sr]k[-_] | gh[opsu]_ | github_pat_ | xox[abp]- | xai- | gsk_ | hf_ | AKIA | AIza
                | eyJ ) [\w.-]{16,} )
    | -----BEGIN\ [A-Z ]{0,20}PRIVATE\ KEY----- [^-]+
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_URL_PASSWORD = regex(r"^([\w+.-]+://[^/:@]*:)[^/?#]*@")
_CREDENTIAL_VARIABLE = regex(r"(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|_PASS)$", re.IGNORECASE)
_SHORTEST_VARIABLE = 8  # Shorter values, such as "true" and "ollama", are everyday words.


def masked(text: str, secrets: Iterable[str] = ()) -> str:
    """Without `secrets`, the environment's credentials, and what is written like a credential."""
    variables = (
        os.environ.get(name, "") for name in os.environ if _CREDENTIAL_VARIABLE.search(name)
    )
    known = {*secrets, *(value for value in variables if len(value) >= _SHORTEST_VARIABLE)}
    for secret in sorted(filter(None, known), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _CREDENTIAL.sub(lambda m: (m["url"] or m["scheme"] or m["name"] or "") + MASK, text)


def without_password(url: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{MASK}@", url)
