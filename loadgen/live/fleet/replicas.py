"""Several servers of one model, taken as one: what they must share, and what adds up."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from loadgen.core.errors import InputError, ServerError
from loadgen.core.records import ServerInfo, known_sum
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.discovery import Discovery
from loadgen.live.settings import Endpoint, place_of

T = TypeVar("T")

MAX_REPLICAS = 256


def require_distinct(endpoints: Sequence[Endpoint]) -> None:
    if not 1 <= len(endpoints) <= MAX_REPLICAS:
        raise InputError(f"Give --url from 1 to {MAX_REPLICAS} times, once for each replica.")
    seen = set()
    for endpoint in endpoints:
        if (place := place_of(endpoint.api(""))) in seen:
            raise InputError(
                f"--url {endpoint.mask(endpoint.url)} names a server twice, which would double its KV size and its "
                "counters. Give each replica once."
            )
        seen.add(place)


def require_alike(endpoints: Sequence[Endpoint], found: Sequence[Discovery]) -> None:
    def kind(replica: Discovery) -> str:
        return f"a simulation of {replica.model}" if replica.stand_in else replica.model

    for endpoint, replica in zip(endpoints, found, strict=True):
        if kind(replica) != kind(found[0]):
            raise InputError(
                f"Replicas must serve one model, but {name_of(endpoints[0])} serves {kind(found[0])} and "
                f"{name_of(endpoint)} serves {kind(replica)}. Measure them in separate runs."
            )


def as_one_server(endpoints: Sequence[Endpoint], servers: Sequence[ServerInfo]) -> tuple[ServerInfo, list[Caveat]]:
    """The replicas' sums, and warnings about how they differ."""
    by_page = {place_of(endpoint.metrics_page): server for endpoint, server in zip(endpoints, servers, strict=True)}
    counted = by_page.values()  # a metrics page that replicas share already holds them all
    block_sizes = {server.block_size for server in servers}
    contexts = {server.max_model_len for server in servers}
    versions = {server.version for server in servers}
    whole = replace(
        servers[0],
        version=servers[0].version if len(versions) == 1 else None,
        block_size=servers[0].block_size if len(block_sizes) == 1 else None,
        max_model_len=min(filter(None, contexts), default=None),
        blocks=known_sum(server.blocks for server in counted),
        kv_cache_tokens=known_sum(server.kv_cache_tokens for server in counted),
        engines=sum(server.engines for server in counted),
    )
    settings: dict[str, set[Any]] = {"block size": block_sizes, "context length": contexts, "version": versions}
    differing = " and ".join(name for name, values in settings.items() if len(values - {None}) > 1)
    warning = Caveat(
        Kind.NOT_COMPARABLE,
        f"The replicas differ in {differing}, so the totals blend unlike servers.",
        "Read each replica's own row.",
    )
    return whole, [warning] if differing else []


async def naming(endpoint: Endpoint, replicas: int, job: Callable[[], Awaitable[T]]) -> T:
    """Where there are several replicas, a failure says whose it is."""
    try:
        return await job()
    except ServerError as error:
        if replicas == 1:
            raise
        raise ServerError(f"Replica {name_of(endpoint)}: {error}") from error


def name_of(endpoint: Endpoint) -> str:
    return endpoint.mask(urlsplit(endpoint.root(""))._replace(query="").geturl().rstrip("/"))
