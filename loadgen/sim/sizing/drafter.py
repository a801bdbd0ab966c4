"""Speculation: which method the flags ask for, how deep it drafts, and what it costs the cache and the scheduler."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.vllm.draft_methods import METHOD_NAMES, DraftMethod, method_marked, method_named, methods_of
from loadgen.core.vllm.draft_rates import check_rates
from loadgen.core.vllm.server_settings import NATIVE_CONNECTOR, Speculation
from loadgen.sim.sizing.draft_weights import DraftWeights, load_weights
from loadgen.sim.sizing.families import family_of
from loadgen.sim.sizing.layers import Layer
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.model_config import ModelConfig, load_model

_BY_BATCH = "num_speculative_tokens_per_batch_size"
_NO_WEIGHTS = DraftWeights()
_NO_METHOD = DraftMethod(name="none", label="no speculation", family="none")


@dataclass(frozen=True)
class Drafter:
    kind: DraftMethod = _NO_METHOD
    tokens: int = 0  # the most drafts of a step
    weights: DraftWeights = _NO_WEIGHTS
    depths: tuple[tuple[int, int], ...] = ()  # from so many requests in a step on, so many drafts
    drops_block: bool = False  # a hit gives up its last block, whose draft KV depends on the token after it
    hash_lookahead: int = 0  # or else a block's hash covers this many tokens after it
    synthetic_rates: tuple[float, ...] | None = None

    @property
    def method(self) -> str | None:
        """vLLM's name for it."""
        return self.kind.name if self.tokens else None

    @property
    def stack(self) -> tuple[Layer, ...]:
        return self.weights.stack

    @property
    def weight_bytes(self) -> float:
        return sum(layer.bytes for layer in self.stack) + self.weights.other_bytes

    @property
    def token_bytes(self) -> int:
        """Of one token's KV in its widest layer."""
        attention = (layer.attention for layer in self.stack if layer.attention)
        return max((each.token_bytes for each in attention if not each.borrows_cache), default=0)

    @property
    def lookahead_tokens(self) -> int:
        """The slots past a request's tokens that its queries take in the KV cache."""
        return self.tokens + (self.kind.drafts_at_once and not self.weights.anchor_drafts) if self.stack else 0

    @property
    def budget_tokens(self) -> int:
        """What each request in a step takes of the token budget besides its own tokens."""
        return self.kind.takes_budget * (self.tokens - self.kind.corrects if self.kind.drafts_at_once else 1)

    def depth_at(self, requests: int) -> int:
        return next((depth for least, depth in reversed(self.depths) if least <= requests), self.tokens)

    def widths(self, most_requests: int) -> dict[int, int]:
        """The tokens that a decode may have, each with the largest batch in which it does."""
        ends = [least - 1 for least, _ in self.depths if 1 < least <= most_requests]
        return {1 + self.depth_at(requests): requests for requests in (*ends, most_requests)}


def make_drafter(config: Speculation | None, model: Model) -> Drafter:
    if config is None:
        return Drafter()
    method, checkpoint = _method(config, model)
    weights = load_weights(method, checkpoint, model)
    if not (tokens := config.num_speculative_tokens or weights.trained_depth or method.default_depth):
        raise InputError("--speculative-config needs num_speculative_tokens.")
    has_hashes = model.settings.enable_prefix_caching or model.settings.kv_connector is not None
    guarded, hashed = method.reads_ahead and not config.disable_eagle_block_drop, _hashes_look_ahead(config, model)
    depths = _depths(config, tokens)
    return Drafter(
        method,
        tokens,
        weights,
        depths=depths if model.parallelism.data == 1 else (),  # vLLM's engines could not keep in step
        drops_block=guarded and not hashed,
        hash_lookahead=int(guarded and hashed and has_hashes),
        synthetic_rates=_synthetic_rates(config, tokens),
    )


def _hashes_look_ahead(config: Speculation, model: Model) -> bool:
    rules = model.release.sizing
    by_connector = {None: rules.lookahead_block_hashes, NATIVE_CONNECTOR: rules.lookahead_hashes_with_offload}
    supported = by_connector.get(model.settings.kv_connector, rules.lookahead_hashes_with_lmcache)
    return supported and not config.disable_lookahead_block_hashes


def _method(config: Speculation, model: Model) -> tuple[DraftMethod, ModelConfig | None]:
    """With its checkpoint's config, if that is at hand. Without a method, vLLM goes by the checkpoint."""
    release, name = model.release, config.model or ""
    methods = methods_of(release)
    asked = config.method or ("ngram" if name in ("ngram", "[ngram]") else "draft_model")
    method = method_named(asked, release)
    if not method or (asked.endswith("_mtp") and asked not in release.table.keys["speculative-config.method"]):
        known = ", ".join(METHOD_NAMES)
        raise InputError(f"Speculation by {asked} is not modelled. Give --speculative-config a method of: {known}.")
    if method.is_lookup or (method.loads == "mtp layer" and (model.mtp_layers or not name)):
        return method, None
    checkpoint = _find_checkpoint(name) if name else None
    declared = method_marked(str(checkpoint.content.get("architectures")), release) if checkpoint else None
    if not config.method or (release.drafting.checkpoint_overrules_method and not method.marks):
        method = declared or method_marked(name, release) or method
    elif declared and declared.name != method.name:
        raise InputError(f"{name} is a checkpoint for {declared.name}, and --speculative-config asks for {asked}.")
    if method.loads == "mtp layer" and model.family is family_of("gemma4"):
        method = methods["gemma_mtp"]
    _require_checkpoint(method, name, checkpoint)
    return method, checkpoint


def _require_checkpoint(method: DraftMethod, name: str, checkpoint: ModelConfig | None) -> None:
    if method.loads == "mtp layer":
        raise InputError(f"MTP from a checkpoint of its own, such as {name}, is not modelled, except for Gemma 4.")
    if method.corrects and not name:
        raise InputError(
            f"{method.label} from the model's own checkpoint is not modelled. Give --speculative-config a separate "
            "checkpoint as model, or measure it with `loadgen run`."
        )
    if method.loads == "model" and not checkpoint:
        fault = f"The config of the draft model {name} was not found" if name else "No draft model is named"
        raise InputError(
            f"{fault}, and its size decides the result. Give --speculative-config its folder or Hugging Face id as "
            f"model, or a method of: {', '.join(each for each in METHOD_NAMES if each != method.name)}."
        )


def _depths(config: Speculation, tokens: int) -> tuple[tuple[int, int], ...]:
    """A range's depth also holds for the batches between its end and the next range."""
    if config.num_speculative_tokens_per_batch_size is None:
        return ()
    ranges = sorted(config.num_speculative_tokens_per_batch_size)
    in_order = all(first <= last for first, last, _ in ranges) and all(a[1] < b[0] for a, b in pairwise(ranges))
    if not (ranges and ranges[0][0] == 1 and in_order):
        raise InputError(
            f"{_BY_BATCH} needs ranges of batch sizes that start at 1 and do not overlap, each with its number of "
            "drafts, such as [[1, 8, 3], [9, 64, 0]]."
        )
    return tuple((first, min(depth, tokens)) for first, _, depth in ranges)


def _find_checkpoint(name: str) -> ModelConfig | None:
    """A server's own path to its drafter often leads nowhere on this machine."""
    return load_model(name) if Path(name).expanduser().exists() else _on_hub(name)


@cache
def _on_hub(name: str) -> ModelConfig | None:
    try:
        return load_model(name)
    except InputError:
        return None


def _synthetic_rates(config: Speculation, tokens: int) -> tuple[float, ...] | None:
    rates, length = config.synthetic_acceptance_rates, config.synthetic_acceptance_length
    if rates is None and length is None and config.rejection_sample_method != "synthetic":
        return None
    if rates is not None and length is None:
        if len(rates) != tokens:
            raise InputError(f"synthetic_acceptance_rates needs {tokens} values, one a draft, and has {len(rates)}.")
        check_rates(rates, "synthetic_acceptance_rates")
        return rates
    if rates is None and length is not None and 1 <= length <= tokens + 1:
        return tuple(min(1.0, max(0.0, length - 1 - position)) for position in range(tokens))
    raise InputError(
        "Synthetic acceptance needs either synthetic_acceptance_rates or a synthetic_acceptance_length "
        f"from 1 to {tokens + 1}."
    )
