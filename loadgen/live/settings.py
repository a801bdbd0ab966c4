"""Where a live run goes and how it asks. Each field is the command-line flag of the same name."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import unquote, urlsplit

from loadgen.core.errors import MAX_SECONDS, InputError, listed, require_range, suggest
from loadgen.core.secrets import mask_text

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
THIS_MACHINE = "localhost"
MAX_WORKERS = 256

Routing = Literal["sticky", "round-robin"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OWN_FIELDS = ("model", "messages", "prompt", "tools", "stream", "stream_options", "n")
_SHORTEST_SECRET = 6  # masking a header value such as "1" would garble every message


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None
    api_key_env: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: Path | None = None
    proxy: str | None = None
    metrics_url: str | None = None
    block_size: int | None = None
    timeout: float = 1800.0
    stall_timeout: float = 120.0

    def __post_init__(self) -> None:
        for flag, url in (("--url", self.url), ("--metrics-url", self.metrics_url), ("--proxy", self.proxy)):
            if url is not None:
                checked_url(flag, url)
        require_range("--block-size", self.block_size, 1)
        require_range("--timeout", self.timeout, 0.001, MAX_SECONDS)
        require_range("--stall-timeout", self.stall_timeout, 0.001, MAX_SECONDS)
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise InputError("--header takes `Name: value` on one line, with no spaces in the name.")

    def api(self, route: str) -> str:
        """The URL of an OpenAI route, however much of `/v1/chat/completions` the user typed."""
        parts = urlsplit(checked_url("--url", self.url))
        path = parts.path.rstrip("/")
        base = path.removesuffix("/chat/completions")
        if base == path and not path.endswith("/v1"):
            base += "/v1"
        return parts._replace(path=f"{base}/{route}", fragment="").geturl()

    def root(self, route: str) -> str:
        """The URL of one of vLLM's own routes, which stand beside `/v1`."""
        parts = urlsplit(self.api(""))
        return parts._replace(path=f"{parts.path.rstrip('/').removesuffix('/v1')}/{route}").geturl()

    @property
    def metrics_page(self) -> str:
        return metrics_page("--metrics-url", self.metrics_url) if self.metrics_url else self.root("metrics")

    @property
    def api_key(self) -> str | None:
        names = (self.api_key_env,) if self.api_key_env else KEY_VARIABLES
        key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
        if self.api_key_env and not key:
            raise InputError("--api-key-env names an environment variable that is not set. It takes a name, not a key.")
        if key and not key.isprintable():
            raise InputError("The API key in the environment holds a line break or a control character.")
        return key

    def headers_for(self, url: str) -> dict[str, str]:
        """The key and the user's headers go to the server's own origin and nowhere else."""
        server = urlsplit(self.api(""))
        if urlsplit(url)[:2] != server[:2]:
            return {}
        authorized = server.username or any(name.lower() == "authorization" for name in self.headers)
        key = None if authorized else self.api_key
        return {**({"Authorization": f"Bearer {key}"} if key else {}), **self.headers}

    def mask(self, text: str) -> str:
        """Gateways echo keys in their errors."""
        password = unquote(urlsplit(self.api("")).password or "")
        known = [self.api_key or "", password, *(value.rpartition(" ")[2] for value in self.headers.values())]
        return mask_text(text, (secret for secret in known if len(secret) >= _SHORTEST_SECRET))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.0
    thinking: bool = False
    max_tokens: int | None = None
    strict_tools: bool = False
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_range("--temperature", self.temperature, 0, 100)
        require_range("--max-tokens", self.max_tokens, 1)
        if taken := [name for name in _OWN_FIELDS if name in self.extra_body]:
            raise InputError(f"--extra-body may not set {', '.join(taken)}: the measurement depends on it.")
        if not isinstance(self.extra_body.get("chat_template_kwargs", {}), Mapping):
            raise InputError("--extra-body: chat_template_kwargs must be a JSON object.")


@dataclass(frozen=True, kw_only=True)
class Metering:
    gpus: str | int | Sequence[str | int] = ()
    dcgm_url: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for url in self.exporters:
            checked_url("--dcgm-url", url)

    @property
    def exporters(self) -> Sequence[str]:
        return listed(self.dcgm_url)

    @property
    def cards(self) -> list[str]:
        given: list[str | int] = listed(self.gpus)
        return ",".join(map(str, given)).replace(",", " ").split()


@dataclass(frozen=True, kw_only=True)
class Fleet:
    workers: int = 1
    ray: str | None = None
    routing: Routing = "sticky"

    def __post_init__(self) -> None:
        require_range("--workers", self.workers, 1, MAX_WORKERS)
        if self.routing not in get_args(Routing):
            raise InputError(f"--routing {self.routing!r} is not known. {suggest(self.routing, get_args(Routing))}")


class Address(NamedTuple):
    host: str
    port: int
    path: str
    query: str


def place_of(url: str) -> Address:
    """The same for the usual spellings of one URL."""
    parts = urlsplit(url)
    host = THIS_MACHINE if parts.hostname in ("127.0.0.1", "::1", "0.0.0.0") else parts.hostname or ""
    return Address(host, parts.port or (443 if parts.scheme == "https" else 80), parts.path.rstrip("/"), parts.query)


def checked_url(flag: str, url: str) -> str:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise InputError(f"{flag}: {mask_text(url)!r} is not a URL like http://localhost:8000.")
    return url


def metrics_page(flag: str, url: str) -> str:
    parts = urlsplit(checked_url(flag, url))
    return parts._replace(path=parts.path if parts.path.strip("/") else "/metrics").geturl()
