"""Speculation: which method the flags ask for, what it costs the cache, and how often its drafts pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from loadgen.core.errors import InputError
from loadgen.core.vllm.server_settings import Speculation
from loadgen.sim.sizing.model import Model, Weights

_WITH_A_LAYER = ("mtp", "eagle", "eagle3")
_LOOKUPS = ("ngram", "ngram_gpu")


@dataclass(frozen=True)
class Drafter:
    method: str | None = None
    tokens: int = 0
    layers: int = 0  # attention layers of its own, each with weights and KV
    layer: Weights = Weights()  # noqa: RUF009
    drops_block: bool = False
    synthetic_rates: tuple[float, ...] | None = None

    @property
    def assumed_rates(self) -> tuple[float, ...]:
        """Round figures for when nothing better is known. A trained head guesses far better than a lookup."""
        first, decay = (0.8, 0.75) if self.layers else (0.15, 0.6)
        return tuple(round(first * decay**position, 4) for position in range(self.tokens))


def make_drafter(config: Speculation | None, model: Model) -> Drafter:
    if config is None:
        return Drafter()
    method = config.method or ("ngram" if config.model in ("ngram", "[ngram]") else "draft_model")
    method = "mtp" if method.endswith("_mtp") else method
    if method not in (*_WITH_A_LAYER, *_LOOKUPS):
        known = ", ".join((*_WITH_A_LAYER, *_LOOKUPS))
        raise InputError(f"Speculation by {method} is not modelled. Give --speculative-config a method of: {known}.")
    if method == "mtp" and not model.mtp_layers:
        raise InputError(f"{model.name} has no MTP layer. Give --speculative-config the method ngram or eagle3.")
    layers = model.mtp_layers if method == "mtp" else int(method in _WITH_A_LAYER)
    tokens = config.num_speculative_tokens or (layers if method == "mtp" else 0)
    if not tokens:
        raise InputError("--speculative-config needs num_speculative_tokens.")
    return Drafter(
        method=method,
        tokens=tokens,
        layers=layers,
        layer=model.draft_layer(method) if layers else Weights(),
        drops_block=layers > 0 and not config.disable_eagle_block_drop,
        synthetic_rates=_synthetic_rates(config, tokens),
    )


def check_rates(rates: Sequence[float], where: str) -> None:
    if not all(0 <= later <= earlier for earlier, later in pairwise([1, *rates])):
        raise InputError(
            f"{where} must be shares from 0 to 1 that never rise, not {list(rates)}: "
            "each is the chance that every draft up to its place passes."
        )


def extend_rates(rates: Sequence[float], tokens: int) -> tuple[float, ...]:
    """Cut the rates to `tokens`, or go on as if each deeper draft passed as often as the last one known."""
    known = [1.0, *rates]
    passing = known[-1] / known[-2] if known[-2] else 0.0
    deeper = (known[-1] * passing ** (depth + 1) for depth in range(tokens - len(rates)))
    return (*rates[:tokens], *deeper)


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
