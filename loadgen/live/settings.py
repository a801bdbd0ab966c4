"""Where a live run goes and how it asks."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import punctuation
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import quote, urlsplit

from loadgen.core.errors import MAX_SECONDS, InputError, listed, suggest
from loadgen.core.files import decode_json
from loadgen.core.secrets import mask_text, secrets_in_url
from loadgen.core.settings import Settings, option

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
THIS_MACHINE = "localhost"
MAX_WORKERS = 256

ApiName = Literal["chat", "messages", "responses"]
Routing = Literal["sticky", "round-robin"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OWN_FIELDS = ("model", "messages", "prompt", "input", "tools", "stream", "stream_options", "n")
_URL_FIELDS = ("url", "metrics_url", "proxy")
_API_ROUTE = re.compile(r"/(chat)/completions$|(?<=/v1)/(messages|responses)$")
_SHORTEST_SECRET = 6  # masking a header value such as "1" would garble every message


def _read_headers(texts: list[str]) -> dict[str, str]:
    pairs = [text.partition(":") for text in texts]
    if not all(colon for _, colon, _ in pairs):
        raise InputError("--header takes `Name: value`, with a colon.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _read_extra_body(texts: list[str]) -> dict[str, Any]:
    where = "--extra-body takes a JSON object in single quotes"
    return {key: value for text in texts if text for key, value in decode_json(text, dict[str, Any], where).items()}


@dataclass(frozen=True)
class Endpoint(Settings):
    url: str
    model: str | None = option(None, "NAME", "The model to ask for.", shown_default="the server's own")
    api_key_env: str | None = option(
        None, "NAME", "The variable that holds the key.", shown_default=", ".join(KEY_VARIABLES)
    )
    headers: Mapping[str, str] = option(
        {}, "'NAME: VALUE'", "May be repeated.", flag="--header", read=_read_headers, secret=True
    )
    ca_file: Path | None = option(None, "FILE", "The PEM certificates to trust.")
    proxy: str | None = option(None, "URL", "An HTTP proxy. Those in the environment are not used.")
    metrics_url: str | None = option(None, "URL", "vLLM's /metrics, if not at --url.")
    block_size: int | None = option(None, "N", "The KV block size, without metrics.", within=(1, 10**9))
    timeout: float = option(1800.0, "SECONDS", "The longest that one request may take.", within=(0.001, MAX_SECONDS))
    stall_timeout: float = option(
        120.0, "SECONDS", "End the run after this long without any sign of work.", within=(0.001, MAX_SECONDS)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _URL_FIELDS:
            if (url := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_url(f"--{name.replace('_', '-')}", url))
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise InputError("--header takes `Name: value` on one line, with no spaces in the name.")

    def api(self, route: str) -> str:
        """The URL of an OpenAI route, however much of `/v1/chat/completions` the user typed."""
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/")
        base = _API_ROUTE.sub("", path)
        if base == path and not path.endswith("/v1"):
            base += "/v1"
        return parts._replace(path=f"{base}/{route}", fragment="").geturl()

    @property
    def typed_api(self) -> str | None:
        """The API whose route the URL ends in."""
        route = _API_ROUTE.search(urlsplit(self.url).path.rstrip("/"))
        return route and (route[1] or route[2])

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
        in_urls = (secret for name in _URL_FIELDS for secret in secrets_in_url(getattr(self, name) or ""))
        known = [self.api_key or "", *in_urls, *(value.rpartition(" ")[2] for value in self.headers.values())]
        return mask_text(text, (secret for secret in known if len(secret) >= _SHORTEST_SECRET))


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    api: ApiName | None = option(None, None, "The API to call.", shown_default="a log's own, or else chat")
    temperature: float | None = option(
        None, "T", "0 is greedy.", shown_default="0; with --thinking, the model's own", within=(0, 100)
    )
    thinking: bool = option(False, None, "Let the model reason before it acts.")
    max_tokens: int | None = option(
        None,
        "N",
        "The longest reply that is not forced.",
        shown_default="1024; 8192 with --thinking; the log's with --natural",
        within=(1, 10**9),
    )
    strict_tools: bool = option(False, None, "Hold calls to the tools' schemas.")
    extra_body: Mapping[str, Any] = option({}, "JSON", "More fields for every request.", read=_read_extra_body)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is None and not self.thinking:  # reasoning models loop at 0, so theirs is left unsaid
            object.__setattr__(self, "temperature", 0.0)
        if self.api not in (None, *get_args(ApiName)):
            raise InputError(f"--api {self.api!r} is not known. {suggest(str(self.api), get_args(ApiName))}")
        if taken := [name for name in _OWN_FIELDS if name in self.extra_body]:
            raise InputError(f"--extra-body may not set {', '.join(taken)}: the measurement depends on it.")
        if not isinstance(self.extra_body.get("chat_template_kwargs", {}), Mapping):
            raise InputError("--extra-body: chat_template_kwargs must be a JSON object.")


@dataclass(frozen=True, kw_only=True)
class Metering(Settings):
    gpus: str | int | Sequence[str | int] = option(
        (), "0,1", "The server's cards: indices, UUIDs or all.", flag="--gpu", read=tuple
    )
    dcgm_url: str | Sequence[str] | None = option(
        None, "URL", "A DCGM exporter on the server's machine. One for each machine.", read=list
    )

    def __post_init__(self) -> None:
        for url in self.exporters:
            checked_url("--dcgm-url", url)

    @property
    def exporters(self) -> Sequence[str]:
        given: list[str] = listed(self.dcgm_url)
        return list(map(with_scheme, given))

    @property
    def cards(self) -> list[str]:
        given: list[str | int] = listed(self.gpus)
        return ",".join(map(str, given)).replace(",", " ").split()


@dataclass(frozen=True, kw_only=True)
class Fleet(Settings):
    workers: int = option(1, "N", "Split the agents over this many processes.", within=(1, MAX_WORKERS))
    ray: str | None = option(None, "ADDRESS", "Start the workers on this Ray cluster.")
    routing: Routing = option("sticky", None, "Keep each task on one replica, or send each step to the next.")

    def __post_init__(self) -> None:
        super().__post_init__()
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


def with_scheme(url: str) -> str:
    """By which it is also known for a URL, and masked as one."""
    return url.strip() if "://" in url else f"http://{url.strip()}"


def checked_url(flag: str, url: str) -> str:
    url = with_scheme(url)
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        typed = mask_text(quote(url, safe=punctuation))  # a space would end what is masked
        raise InputError(f"{flag}: {typed!r} is not a URL like http://localhost:8000.")
    return url


def metrics_page(flag: str, url: str) -> str:
    parts = urlsplit(checked_url(flag, url))
    return parts._replace(path=parts.path if parts.path.strip("/") else "/metrics").geturl()
