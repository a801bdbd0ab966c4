"""What a server says about itself: its model, its version and its cache."""

from dataclasses import dataclass, field
from pathlib import PurePath

import msgspec
from msgspec import Struct

from loadgen.analysis.run.cures import cures_for
from loadgen.analysis.run.reuse import derived_kv_tokens
from loadgen.core.accuracy import Calibration
from loadgen.core.errors import InputError, ServerError, suggest
from loadgen.core.records import Positive, ServerInfo
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure, UntrustedCertificate
from loadgen.live.settings import KEY_VARIABLES, Endpoint
from loadgen.live.telemetry.monitor import scrape

STAND_IN_OWNER = "loadgen-simulator"


class StandInInfo(Struct):
    """What `loadgen serve` adds to its entry in the model list."""

    speed: float = 1.0
    card: str | None = None
    args: list[str] | None = None
    calibration: Calibration | None = None


class _Model(Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: Positive | None = None
    loadgen: StandInInfo | None = None


class _ModelList(Struct):
    data: list[_Model]


class _Version(Struct):
    version: str


@dataclass
class Discovery:
    model: str
    server: ServerInfo
    is_vllm: bool
    stand_in: StandInInfo | None
    listed_models: list[str]
    weights: str | None = None  # the path or the hub name that the model was loaded from
    warnings: list[Caveat] = field(default_factory=list)


async def discover(client: Client) -> Discovery:
    endpoint = client.endpoint
    models = await _list_models(client)
    model = _choose(models, endpoint.model)
    version = await _version(client)
    server = ServerInfo(model=model.id, version=version, owned_by=model.owned_by, max_model_len=model.max_model_len)
    stand_in = (model.loadgen or StandInInfo()) if model.owned_by == STAND_IN_OWNER else None
    found = Discovery(model.id, server, model.owned_by == "vllm", stand_in, [entry.id for entry in models], model.root)
    if page := await scrape(client):
        page.describe_cache(server)
        if server.blocks and not server.kv_cache_tokens:
            _derive_kv_size(found)
    else:
        found.warnings.append(
            Caveat(
                Kind.NO_METRICS,
                f"No vLLM metrics at {endpoint.mask(endpoint.metrics_page)}, so KV size, preemptions and draft "
                "acceptance are unknown.",
                f"{cures_for(server).metrics}.",
            )
        )
    if server.block_size and endpoint.block_size not in (None, server.block_size):
        found.warnings.append(
            Caveat(Kind.UNUSED_SETTING, f"The server's block size is {server.block_size}, so --block-size is not used.")
        )
    server.block_size = server.block_size or endpoint.block_size
    if stand_in and stand_in.speed != 1:
        found.warnings.append(
            Caveat(
                Kind.NOT_MODELLED,
                f"The stand-in server runs at {stand_in.speed:g} times real time, and so do these rates.",
            )
        )
    return found


def _derive_kv_size(found: Discovery) -> None:
    found.server.kv_cache_tokens = derived_kv_tokens(found.server, found.weights)
    if found.server.kv_cache_tokens is None:
        found.warnings.append(
            Caveat(
                Kind.UNKNOWN_FIGURE,
                "The KV size is unknown. This vLLM does not export it, and this model's layers may not all share a "
                "block, so its blocks do not settle it.",
                "vLLM 0.24 and later export it.",
            )
        )


def require_own_flags(found: Discovery, flags: Flags) -> None:
    """A misspelt flag or another model's command would be recorded as this server's. A gateway may rename models."""
    if slips := flags.misspelt(found.server.version or flags.version):
        raise InputError(" ".join(slips))
    if not (flags.model and found.is_vllm and found.weights):
        return
    given, served = (PurePath(name).name.lower() for name in (flags.model, found.weights))
    if given != served and flags.model not in found.listed_models:
        raise InputError(
            f"The flags after `--` start {flags.model}, but this server runs {found.weights}. Give this server's own "
            "flags, or leave them out."
        )


def require_listed_model(failure: RequestFailure, found: Discovery) -> None:
    """Only after a refusal, since a gateway may serve more models than it lists."""
    model, listed = found.model, found.listed_models
    if failure.status in (400, 404) and listed and model not in listed:
        raise InputError(f"--model: the server has no model {model!r}. {suggest(model, listed)}") from None


def explain(failure: RequestFailure, endpoint: Endpoint) -> ServerError:
    """The cause and the cure, for a failure that has nothing to do with what was asked."""
    url = endpoint.mask(endpoint.url)
    if failure.kind == "refused":
        variable = endpoint.api_key_env or " or ".join(KEY_VARIABLES)
        what = "refused the API key" if endpoint.api_key else "wants an API key"
        return ServerError(f"{url} {what} ({failure.message}). Set {variable}, or name another with --api-key-env.")
    if isinstance(failure, UntrustedCertificate):
        return ServerError(f"The certificate of {url} is not trusted ({failure.message}). Give its CA with --ca-file.")
    if failure.status is None and failure.kind in ("connection", "timeout"):
        return ServerError(f"Cannot reach {url}: {failure.message}. Check --url, and that the server has started.")
    return ServerError(f"{url} failed a first request: {failure.message}")


async def _list_models(client: Client) -> list[_Model]:
    """A gateway may hide the list, which matters only if the user named no model."""
    endpoint = client.endpoint
    try:
        return msgspec.json.decode(await client.get(endpoint.api("models")), type=_ModelList).data
    except RequestFailure as failure:
        if failure.status is None or (failure.kind == "refused" and not endpoint.model):
            raise explain(failure, endpoint) from failure
        problem = failure.message
    except (msgspec.DecodeError, RecursionError) as error:
        problem = str(error)
    if endpoint.model:
        return []
    raise ServerError(
        f"{endpoint.mask(endpoint.api('models'))} lists no models ({problem}). Check --url, or give --model."
    )


def _choose(models: list[_Model], name: str | None) -> _Model:
    if name:
        return next((model for model in models if model.id == name), _Model(name))
    bases = [model for model in models if not model.parent]  # the others are LoRA adapters
    if len({model.root or model.id for model in bases}) != 1:
        choices = suggest("", (model.id for model in models)) if models else ""
        raise InputError(f"The server lists {len(models)} models. Name one with --model. {choices}".strip())
    return bases[0]


async def _version(client: Client) -> str | None:
    try:
        return msgspec.json.decode(await client.get(client.endpoint.root("version")), type=_Version).version
    except (RequestFailure, msgspec.DecodeError, RecursionError):
        return None
