"""A candidate: a card, a number of GPUs and flags. It is the user's own server, with some changes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from hashlib import sha256
from math import ceil
from typing import Any, Self

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import SPECULATION_FLAGS, speculative_config
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.server import Server, WouldNotStartError

SPECULATION, NO_SPECULATION = "speculation", "none"
CHOSEN_FLAGS = ("max-model-len", "max-num-seqs")
POOL_FLAGS = ("num-gpu-blocks-override", "kv-cache-memory-bytes")

CONTEXT_MARGIN = 1.25  # real tasks outgrow a sample of them
LEAST_CONTEXT = 2048
USUAL_SEQUENCES = 256  # with as many, vLLM captures its largest CUDA graphs
BLOCKS_MARGIN = 0.8  # the pool is an estimate, and a hybrid with more sequences than blocks does not start
SEQUENCES_MAY_COST = 0.02  # of the pool, beyond what the agents need


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate:
    setup: Setup  # with the user's own flags
    changes: Mapping[str, str] = field(default_factory=dict)  # by lever: the flags that it sets, as they are typed
    deployment: Deployment = ONE_SERVER
    acceptance: Mapping[str, DraftRates] = field(default_factory=dict)  # by speculation, such as ngram-3, or by method
    draft_keys: Mapping[str, Any] = field(default_factory=dict)  # the user's, for every depth of their method
    # With a context, whichever of `CHOSEN_FLAGS` the flags leave unsaid is chosen to suit it and so many agents.
    context: int | None = None
    agents: int = 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """Names all that a simulation of it depends on."""
        setup = self.setup
        server = (setup.model, setup.hardware, setup.release, setup.extra_bytes, setup.flags.with_environment())
        rest = (sorted(self.changes.items()), self.deployment, self.draft_rates, self.context, self.agents)
        return sha256(repr((server, rest)).encode()).hexdigest()

    def changed(self, lever: str, flags: str | None) -> Self:
        """`None` goes back to what the user has, and no flags at all take the user's speculation away."""
        changes = {name: value for name, value in {**self.changes, lever: flags}.items() if value is not None}
        return replace(self, changes=changes)

    def without(self, lever: str) -> Self:
        return self.changed(lever, None)

    def with_pool_bytes(self, pool_bytes: float) -> Self:
        """On a card with as much more or less memory as leaves this much for the KV cache."""
        setup = replace(self.setup, flags=self.setup.flags.without(*POOL_FLAGS))
        return replace(self, setup=replace(setup, extra_bytes=self.extra_bytes_for(pool_bytes)))

    def extra_bytes_for(self, pool_bytes: float) -> float:
        return round((self.setup.extra_bytes or 0) + pool_bytes - self.server.free_bytes)

    @cached_property
    def flags(self) -> Flags:
        """The user's, with the changes."""
        flags = self.setup.flags
        if SPECULATION in self.changes:
            flags = flags.without(*SPECULATION_FLAGS).override(self.changes[SPECULATION])
        for lever, value in sorted(self.changes.items()):
            if lever != SPECULATION and (speculative_config(flags) or not value.startswith("-sc.")):
                flags = flags.override(value)
        return flags

    @property
    def speculation(self) -> str:
        drafts = speculative_config(self.flags)
        return f"{drafts.get('method')}-{drafts.get('num_speculative_tokens')}" if drafts else NO_SPECULATION

    @property
    def draft_rates(self) -> DraftRates | None:
        name = self.speculation
        return self.acceptance.get(name) or self.acceptance.get(name.partition("-")[0])

    @property
    def refusal(self) -> str | None:
        """Why vLLM would not start with it, or not with room for the longest task."""
        return found if isinstance(found := _started(self), str) else None

    @property
    def server(self) -> Server:
        if isinstance(found := _started(self), str):
            raise WouldNotStartError(found)
        return found

    @property
    def cards(self) -> int:
        """Of one replica."""
        return self.server.model.gpus * self.server.engines

    def unchecked(self) -> Server:
        """The server as the flags describe it, whether or not it would start."""
        return replace(self.setup, flags=self.flags).draft()


@lru_cache(maxsize=1024)
def _started(candidate: Candidate) -> Server | str:
    setup = replace(candidate.setup, flags=candidate.flags)
    own_layer = candidate.speculation.startswith("mtp") and "model" not in (speculative_config(setup.flags) or {})
    try:
        if own_layer and not _without_drafts(setup).model.mtp_layers:
            return f"{setup.model.name} has no MTP layer."
        return (_suited(setup, candidate.context, candidate.agents) if candidate.context else setup).start()
    except InputError as error:  # also of flags that are not modelled together, or that this release lacks
        return str(error)


def _suited(setup: Setup, needed: int, agents: int) -> Setup:
    """The context gets a margin where memory allows. One that the flags state is kept, and agents compact to it."""
    if not (context_is_stated := (_without_drafts(setup).model.settings.max_model_len or 0) > 0):
        wanted = max(LEAST_CONTEXT, power_of_two(CONTEXT_MARGIN * needed))
        fits_itself = setup.flags.text("max-model-len")  # auto
        if not fits_itself:
            setup = setup.with_flags(f"--max-model-len {min(wanted, _without_drafts(setup).model.longest_context)}")
    if not setup.flags.text("max-num-seqs"):
        setup = setup.with_flags(f"--max-num-seqs {_sequences(setup, agents)}")
    if context_is_stated:
        return setup
    draft = setup.draft()
    room = draft.engine.max_model_len
    if not fits_itself and draft.engine.blocks and (safe := safe_context(draft)) < room:
        room = min(safe, 1024 * ceil(CONTEXT_MARGIN * needed / 1024))
        setup = setup.with_flags(f"--max-model-len {room}")
    if room < needed:
        raise WouldNotStartError(
            f"Memory is short: the KV cache on {draft.card.name} holds a context of {room:,} tokens, and the longest "
            f"task needs {needed:,}."
        )
    return setup


def _without_drafts(setup: Setup) -> Server:
    return replace(setup, flags=setup.flags.without(*SPECULATION_FLAGS)).draft()


def _sequences(setup: Setup, agents: int) -> int:
    """Enough for the agents, and more as long as that takes next to nothing from the KV cache."""
    default = setup.draft()
    least = default.model.settings.max_num_active_seqs or 1
    most = min(max(USUAL_SEQUENCES, power_of_two(agents)), default.engine.token_budget)
    counts = sorted({max(least, min(1 << power, most)) for power in range(most.bit_length() + 1)})

    @cache
    def blocks(count: int) -> int:
        return setup.with_flags(f"--max-num-seqs {count}").draft().engine.blocks

    def starts(count: int) -> bool:
        return count == counts[0] or not default.layout.state_groups or count <= BLOCKS_MARGIN * blocks(count)

    enough = next(filter(starts, reversed(counts[: bisect_left(counts, agents) + 1])))
    least_blocks = (1 - SEQUENCES_MAY_COST) * blocks(enough)
    return next(count for count in reversed(counts) if starts(count) and blocks(count) >= least_blocks)


def safe_context(server: Server) -> int:
    """A long prefill holds one more state than vLLM checks for at the start, and hangs without room for it."""
    return server.layout.longest_context(server.engine.blocks - server.layout.state_groups)


def power_of_two(at_least: float) -> int:
    return 1 << (round(at_least) - 1).bit_length()
