"""One server of the sweep, with the flags that the user left unsaid chosen to suit the workload."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from loadgen.core.records import SolveRate
from loadgen.core.vllm.flags import Flags
from loadgen.sim.simulation import DraftRates
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.server import Server, WouldNotStartError, draft_server, size_server
from loadgen.sim.timing.profile import Hardware

NO_SPECULATION = "none"
CHOSEN_FLAGS = ("max-model-len", "max-num-seqs")
POOL_FLAGS = ("num-gpu-blocks-override", "kv-cache-memory-bytes")

CONTEXT_MARGIN = 1.25  # real tasks outgrow a sample of them
LEAST_CONTEXT = 2048
USUAL_SEQUENCES = 256  # with as many, vLLM captures its largest CUDA graphs
BLOCKS_MARGIN = 0.8  # the pool is an estimate, and a hybrid with more sequences than blocks does not start
SEQUENCES_MAY_COST = 0.02  # of the pool, beyond what the agents need


@dataclass(frozen=True)
class Site:
    """A card or a profile, as the user gave it."""

    name: str
    hardware: Hardware
    given: str
    extra_bytes: float | None = None  # more memory than estimated, where a measured run showed it


@dataclass(frozen=True, kw_only=True)
class Setting:
    site: Site
    model: ModelConfig
    speculation: str
    kv_cache_dtype: str
    gpus: int
    flags: Flags
    acceptance: DraftRates | None
    solve_rate: SolveRate | None
    least_context: int  # what the shortest task needs
    longest_context: int
    agents: int  # the most that it should be ready for

    @property
    def variant(self) -> tuple[str, str, int]:
        """What the settings that differ only in speculation have in common."""
        return self.site.name, self.kv_cache_dtype, self.gpus

    def start(self) -> Server:
        """Raises `WouldNotStartError`."""
        if self.speculation.startswith("mtp") and not self.without_drafts().draft().model.mtp_layers:
            raise WouldNotStartError(f"{self.model.name} has no MTP layer.")
        context_is_stated = self.flags.text("max-model-len")
        flags = self.flags if context_is_stated else self.with_wanted_context().flags
        if not flags.text("max-num-seqs"):
            flags = flags.override(f"--max-num-seqs {self._sequences(flags)}")
        draft = self.draft(flags)
        if not context_is_stated and draft.engine.blocks and (safe := safe_context(draft)) < draft.engine.max_model_len:
            if safe < self.least_context:
                raise WouldNotStartError(
                    f"The KV cache on {self.site.name} holds a context of {safe:,} tokens, and the shortest task "
                    f"needs {self.least_context:,}."
                )
            flags = flags.override(
                f"--max-model-len {min(safe, 1024 * ceil(CONTEXT_MARGIN * self.longest_context / 1024))}"
            )
        return size_server(self.model, self.site.hardware.card, flags, extra_bytes=self.site.extra_bytes)

    def with_wanted_context(self) -> Self:
        wanted = max(LEAST_CONTEXT, _power_of_two(CONTEXT_MARGIN * self.longest_context))
        context = min(wanted, self.without_drafts().draft().model.longest_context)
        return replace(self, flags=self.flags.override(f"--max-model-len {context}"))

    def without_drafts(self) -> Self:
        flags = self.flags.without("speculative-config")
        return replace(self, speculation=NO_SPECULATION, flags=flags, acceptance=None)

    def with_memory(self, extra_bytes: float) -> Self:
        """On a card with so much more memory, all of which vLLM may use."""
        return replace(self, site=replace(self.site, extra_bytes=extra_bytes), flags=self.flags.without(*POOL_FLAGS))

    def draft(self, flags: Flags | None = None) -> Server:
        return draft_server(self.model, self.site.hardware.card, flags or self.flags, self.site.extra_bytes or 0)

    def _sequences(self, flags: Flags) -> int:
        """Enough for the agents, and more as long as that takes next to nothing from the KV cache."""
        default = self.draft(flags)
        least = default.model.settings.max_num_active_seqs or 1
        most = min(max(USUAL_SEQUENCES, _power_of_two(self.agents)), default.engine.token_budget)
        blocks: dict[int, int] = {}
        for count in sorted({max(least, min(2**power, most)) for power in range(most.bit_length() + 1)}):
            engine = self.draft(flags.override(f"--max-num-seqs {count}")).engine
            if not blocks or not engine.state_groups or count <= BLOCKS_MARGIN * engine.blocks:
                blocks[count] = engine.blocks
        enough = next((count for count in blocks if count >= self.agents), max(blocks))
        return max(count for count in blocks if blocks[count] >= (1 - SEQUENCES_MAY_COST) * blocks[enough])


def safe_context(server: Server) -> int:
    """A long prefill holds one more state than vLLM checks for at the start, and hangs without room for it."""
    return server.layout.longest_context(server.engine.blocks - server.layout.state_groups)


def _power_of_two(at_least: float) -> int:
    return 1 << (round(at_least) - 1).bit_length()
