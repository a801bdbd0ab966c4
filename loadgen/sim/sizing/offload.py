"""The flags that offload KV to host memory, and the tier that they give."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.engine.config import EngineConfig, HostTier
from loadgen.sim.engine.groups import FullGroup, ceil_div

_GIB = 2**30
_MMAP_BYTES = 4096
_SMALL_PAGE_BYTES = 28 * 1024  # smaller pages are loaded by one kernel
_NATIVE, _LMCACHE, _LMCACHE_SERVER = "OffloadingConnector", "LMCacheConnectorV1", "LMCacheMPConnector"
_BACKENDS = {"native": _NATIVE, "lmcache": _LMCACHE_SERVER}
_LMCACHE_CHUNK, _LMCACHE_GIB = 256, 5  # its defaults: tokens, and memory for each GPU
_DISAGGREGATED = ("Nixl", "P2p", "Mooncake", "MoRI")
# Options of the native connector that are modelled at this value only, and those that change no figure.
_FIXED = {
    "spec_name": "CPUOffloadingSpec",
    "eviction_policy": "lru",
    "offload_prompt_only": True,
    "store_threshold": 0,
    "store_trigger": "on_compute",
    "sync_load_budget_bytes": 0,
}
_READ = ("cpu_bytes_to_use", "block_size", "blocks_per_chunk", "self_describing_kv_events", "max_tracker_size")
_LMCACHE_TIERS = ("local_disk", "remote_url", "config_file", "enable_pd", "enable_p2p", "enable_blending")


@dataclass(frozen=True)
class _WantedTier:
    size: float  # in bytes
    for_each_gpu: bool = False
    chunk_blocks: int = 1
    chunk_tokens: int | None = None


def with_connector_limits(flags: Flags) -> Flags:
    """vLLM's LMCache connectors know one cache group, so it turns the hybrid manager off for them."""
    if _connector(flags) in (None, _NATIVE) or "disable-hybrid-kv-cache-manager" in flags:
        return flags
    return flags.override(["--disable-hybrid-kv-cache-manager"])


def offload_warnings(flags: Flags) -> Iterator[Caveat]:
    if _connector(flags) not in (None, _NATIVE):
        yield Caveat(
            Kind.NOT_MODELLED,
            "LMCache is an approximation: it is simulated as vLLM's own offload, with LMCache's size and chunks.",
        )


def host_tier(
    flags: Flags,
    engine: EngineConfig,
    *,
    block_bytes: int,
    gpus: int,
    shared_by_gpus: bool,
    link_gb_s: float,
    layers: int,
) -> HostTier | None:
    """`block_bytes` and `layers` are one GPU's. With latent attention the GPUs share one copy on the host."""
    if (connector := _connector(flags)) is None:
        return None
    if connector != _NATIVE and (engine.state_groups or len(engine.groups) > 1):
        raise InputError(
            "vLLM's LMCache connectors do not start with recurrent or compressed layers. Use its own offload: "
            "--kv-offloading-size, without --kv-offloading-backend."
        )
    asked = _native(flags) if connector == _NATIVE else _lmcache(flags, connector)
    blocks = _chunk_blocks(asked, engine, exact=connector == _NATIVE)
    copies = 1 if shared_by_gpus or asked.for_each_gpu else gpus
    chunk_bytes = ceil_div(block_bytes * blocks * copies, _MMAP_BYTES) * _MMAP_BYTES
    if asked.size < chunk_bytes * len(engine.groups):
        useful_gib = math.ceil(2 * engine.blocks * block_bytes * copies / _GIB)
        raise InputError(
            f"A host tier of {asked.size / _GIB:.3g} GiB cannot hold a single block of each layer, which takes "
            f"{chunk_bytes * len(engine.groups) / _GIB:.3g} GiB. It holds a copy of what the GPU holds too, so give "
            f"it more than that, such as --kv-offloading-size {useful_gib}, or leave offload out."
        )
    if engine.state_groups and not engine.prefix_caching:
        raise InputError("vLLM offloads recurrent layers only with prefix caching. Turn it on, or leave offload out.")
    for group in engine.groups:
        if not isinstance(group, FullGroup) and (engine.retention_interval or 0) % (group.block_size * blocks):
            raise InputError(
                f"With offload, --prefix-cache-retention-interval must be a multiple of {group.block_size * blocks}."
            )
    pages = ceil_div(layers, len(engine.groups))
    stored_pages = blocks * pages * (connector == _NATIVE)  # LMCache has kernels of its own
    return HostTier(
        chunks=int(asked.size // chunk_bytes),
        chunk_blocks=blocks,
        chunk_s=block_bytes * blocks / (link_gb_s * 1e9),  # each GPU has a link of its own
        chunk_pages=(stored_pages, stored_pages * (block_bytes >= pages * _SMALL_PAGE_BYTES)),
    )


def _connector(flags: Flags) -> str | None:
    """--kv-offloading-size wins over the connector and role of --kv-transfer-config."""
    if flags.text("kv-offloading-size") is not None:
        if (backend := flags.text("kv-offloading-backend") or "native") not in _BACKENDS:
            raise InputError(f"--kv-offloading-backend is native or lmcache, not {backend}.")
        return _BACKENDS[backend]
    config = flags.json("kv-transfer-config") or {}
    connector, role = config.get("kv_connector"), config.get("kv_role")
    if connector is None:
        return None
    if role in ("kv_producer", "kv_consumer") or str(connector).startswith(_DISAGGREGATED):
        raise InputError(
            f"Separate prefill and decode servers ({connector} in --kv-transfer-config) are not modelled. Simulate one "
            "server that does both, or measure them with `loadgen run`."
        )
    if connector not in (_NATIVE, _LMCACHE, _LMCACHE_SERVER):
        raise InputError(
            f"{connector} in --kv-transfer-config is not modelled: only {_NATIVE} and LMCache's CPU tier are. Use "
            "--kv-offloading-size, or measure it with `loadgen run`."
        )
    if role != "kv_both":
        raise InputError('--kv-transfer-config needs "kv_role": "kv_both" beside its connector.')
    return str(connector)


def _extra_config(flags: Flags) -> Mapping[str, Any]:
    extra = (flags.json("kv-transfer-config") or {}).get("kv_connector_extra_config") or {}
    if not isinstance(extra, dict):
        raise InputError("kv_connector_extra_config in --kv-transfer-config must be a JSON object.")
    return extra


def _native(flags: Flags) -> _WantedTier:
    extra = _extra_config(flags)
    for key, value in extra.items():
        if key == "num_cpu_blocks":
            raise InputError("vLLM does not read num_cpu_blocks. Give --kv-offloading-size, in GiB.")
        if key not in _READ and (key not in _FIXED or value != _FIXED[key]):
            raise _not_modelled(f"{key} in kv_connector_extra_config")
    if "block_size" in extra and "blocks_per_chunk" in extra:
        raise InputError("kv_connector_extra_config takes block_size or blocks_per_chunk, not both.")
    if flags.text("kv-offloading-size") is None and "cpu_bytes_to_use" not in extra:
        raise InputError(f"{_NATIVE} needs a size: cpu_bytes_to_use in its extra config, or --kv-offloading-size.")
    return _WantedTier(
        _flag_bytes(flags) or _positive("cpu_bytes_to_use", extra["cpu_bytes_to_use"]),
        chunk_blocks=math.ceil(_positive("blocks_per_chunk", extra.get("blocks_per_chunk", 1))),
        chunk_tokens=math.ceil(_positive("block_size", extra["block_size"])) if "block_size" in extra else None,
    )


def _lmcache(flags: Flags, connector: str) -> _WantedTier:
    """Its options come from LMCACHE_ variables, or from keys that start with `lmcache.`."""
    options = {name.lower().removeprefix("lmcache_"): value for name, value in flags.environment.items()}
    options |= {key.removeprefix("lmcache."): value for key, value in _extra_config(flags).items()}
    for key in filter(options.get, _LMCACHE_TIERS):
        raise _not_modelled(f"LMCache's {key}")
    if str(options.get("local_cpu")).lower() in ("false", "0"):
        raise _not_modelled("LMCache without its CPU tier")
    chunk = math.ceil(_positive("LMCache's chunk_size", options.get("chunk_size", _LMCACHE_CHUNK)))
    if connector == _LMCACHE:
        gib = _positive("LMCache's max_local_cpu_size", options.get("max_local_cpu_size", _LMCACHE_GIB))
        return _WantedTier(gib * _GIB, for_each_gpu=True, chunk_tokens=chunk)
    if not (size := _flag_bytes(flags)):
        raise InputError(
            "The LMCache server's memory is not among vLLM's flags. Give it in GiB: --kv-offloading-backend lmcache "
            "--kv-offloading-size N."
        )
    return _WantedTier(size, chunk_tokens=chunk)


def _chunk_blocks(asked: _WantedTier, engine: EngineConfig, *, exact: bool) -> int:
    if asked.chunk_tokens is None:
        return asked.chunk_blocks
    if engine.alignment != engine.block_size:
        raise InputError("This model's blocks differ in size, so give blocks_per_chunk in place of block_size.")
    if exact and asked.chunk_tokens % engine.block_size:
        raise InputError(f"block_size in kv_connector_extra_config must be a multiple of {engine.block_size}.")
    return ceil_div(asked.chunk_tokens, engine.block_size)


def _flag_bytes(flags: Flags) -> float | None:
    text = flags.text("kv-offloading-size")
    return None if text is None else _positive("--kv-offloading-size, in GiB,", text) * _GIB


def _positive(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < 2**62:
        raise InputError(f"{name} must be a number above 0, not {value}. For no offload, leave its flags out.")
    return number


def _not_modelled(what: str) -> InputError:
    return InputError(
        f"{what} is not modelled, and would change the result. Leave it out, or measure it with `loadgen run`."
    )
