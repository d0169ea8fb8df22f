"""What a Redis URL says. No message quotes it, since it may hold a password."""

from __future__ import annotations

from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from crewai_py.errors import ConfigError


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool
    database: int
    ca_file: str | None
    user: str = field(repr=False)
    password: str = field(repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'rediss' if self.tls else 'redis'}://{host}:{self.port}/{self.database}"


def parse(url: object) -> Address:
    address = _read(url.strip()) if isinstance(url, str) else None
    if address is None:
        raise ConfigError(
            "A Redis URL is redis://[[user]:password@]host[:port][/database], or rediss://... for "
            "TLS, which may end in ?ssl_ca_certs=FILE. In a password, write / ? # % [ ] as "
            "%2F %3F %23 %25 %5B %5D."
        )
    return address


def _read(url: str) -> Address | None:
    try:
        parts = urlsplit(url)
        port, options = parts.port, dict(parse_qsl(parts.query, strict_parsing=True))
        (parts.hostname or "").encode("idna")
        database = int(options.pop("db", None) or parts.path.strip("/") or 0)
    except ValueError:
        return None
    tls = parts.scheme == "rediss"
    ca_file = options.pop("ssl_ca_certs", None) if tls else None
    if not (tls or parts.scheme == "redis") or not parts.hostname or options or parts.fragment:
        return None
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if parts.password is None:  # As redis-cli reads redis://password@host.
        user, password = "", user
    return Address(parts.hostname, port or 6379, tls, database, ca_file, user, password)
