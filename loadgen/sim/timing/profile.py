"""A profile: the cost model's terms for one card, and what they were fitted on."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import ValidationError

from loadgen.core.errors import InputError
from loadgen.core.files import read_stored
from loadgen.core.records import Count, Run
from loadgen.core.result import Result
from loadgen.core.vllm.releases.release import UNSTATED
from loadgen.core.warnings import Caveat
from loadgen.sim.sizing.cards import CARDS, Card
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.defaults import default_terms
from loadgen.sim.timing.terms import Terms

FORMAT = 2
MARGIN = 1.25  # how far beyond the fitted range a result still counts as calibrated


class Coverage(Struct, kw_only=True, frozen=True):
    """The range of work in some runs."""

    shortest_prompt: Count
    longest_prompt: Count
    largest_batch: Count  # requests in one step
    draft_tokens: Count
    features: tuple[str, ...]

    @classmethod
    def of(cls, server: Server, cost: StepCost, run: Run) -> Self:
        prompts = [step.prompt_tokens or 0 for step in run.steps if not step.failed] or [0]
        features = {
            **{f"steps with {launch}": True for launch in cost.launches},
            "a draft layer": bool(server.drafter.stack),
            "no async scheduling": not server.engine.async_scheduling,
            "torch.compile" if server.graphs.fused else "no torch.compile": True,
            f"{server.model.gpus} GPUs": server.model.gpus > 1,
            "an fp8 KV cache": server.model.settings.kv_cache_dtype.startswith("fp8"),
        }
        return cls(
            shortest_prompt=min(prompts),
            longest_prompt=max(prompts),
            largest_batch=cost.largest_batch,
            draft_tokens=server.drafter.tokens,
            features=tuple(sorted(name for name, present in features.items() if present)),
        )

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            shortest_prompt=min(part.shortest_prompt for part in parts),
            longest_prompt=max(part.longest_prompt for part in parts),
            largest_batch=max(part.largest_batch for part in parts),
            draft_tokens=max(part.draft_tokens for part in parts),
            features=tuple(sorted({name for part in parts for name in part.features})),
        )

    def beyond(self, fitted: "Coverage") -> Iterator[str]:
        if self.longest_prompt > MARGIN * fitted.longest_prompt:
            yield f"prompts of {self.longest_prompt:,} tokens (fitted up to {fitted.longest_prompt:,})"
        if self.largest_batch > MARGIN * fitted.largest_batch:
            yield f"{self.largest_batch} requests in a step (fitted up to {fitted.largest_batch})"
        if self.draft_tokens > fitted.draft_tokens:
            yield f"draft depth {self.draft_tokens} (fitted up to {fitted.draft_tokens})"
        yield from (name for name in self.features if name not in fitted.features)


class ModelIdentity(Struct, kw_only=True, frozen=True):
    """One model goes by many names, so it is known by its size."""

    name: str
    active_parameters: Count
    weight_bytes: Count

    @classmethod
    def of(cls, model: Model) -> Self:
        layers, gpus = model.layer_counts.items(), model.parallelism.tensor
        parameters = gpus * sum(count * layer.active_parameters for layer, count in layers)
        size = gpus * sum(count * layer.bytes for layer, count in layers)
        return cls(name=model.name, active_parameters=round(parameters), weight_bytes=round(size))

    def is_like(self, other: "ModelIdentity") -> bool:
        pairs = ((self.active_parameters, other.active_parameters), (self.weight_bytes, other.weight_bytes))
        return all(abs(ours - theirs) <= 0.02 * ours for ours, theirs in pairs)


class RunFit(Struct, kw_only=True):
    """Simulated over measured, less 1."""

    run: str
    tasks_per_hour: float  # measured
    error: float
    energy_error: float | None = None
    held_out_error: float | None = None  # by terms that were fitted without this run
    held_out_energy_error: float | None = None


class Profile(Result, kw_only=True):
    format: int = FORMAT
    basis: Literal["recorded", "published"] = "recorded"  # run folders, or only a study's tables
    vllm_version: str = UNSTATED
    model: ModelIdentity
    card: dict[str, str | float | bool | None]
    terms: Terms
    coverage: Coverage
    energy_fitted: bool = False
    error: float | None = None  # the worst held-out error in tasks an hour, or the worst miss of a published figure
    runs: list[RunFit] = field(default_factory=list)
    warnings: list[Caveat] = field(default_factory=list)


class Hardware(Struct, frozen=True):
    """A card, and the profile that was fitted for it, if there is one."""

    card: Card
    profile: Profile | None = None
    profile_name: str | None = None

    @property
    def terms(self) -> Terms:
        return self.profile.terms if self.profile else default_terms(self.card)


def load_profile(path: Path) -> Hardware:
    what = "a profile that `loadgen calibrate` wrote"
    profile = read_stored(path, Profile, FORMAT, what)
    if profile.format == 1:  # it tied these two terms to others
        tied = {"tokenize_s": profile.terms.request_s / 4000, "state_piecewise_share": profile.terms.piecewise_share}
        profile.terms = replace(profile.terms, **tied)
    try:
        return Hardware(_stored_card(profile.card), profile, path.name)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, ("card", *fault["loc"])))
        raise InputError(f"{path} is not {what}: {key}: {fault['msg']}.") from error


def _stored_card(stored: dict[str, str | float | bool | None]) -> Card:
    """A preset may have gained keys since the profile was written."""
    preset = CARDS.get(str(stored.get("name")))
    return preset if preset and stored.items() <= preset.model_dump().items() else Card.model_validate(stored)
