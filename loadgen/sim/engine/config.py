"""All that vLLM's scheduler and KV cache know of a server. Models, cards and flags are resolved before this."""

from dataclasses import dataclass, field
from math import gcd, lcm

from loadgen.core.vllm.releases.release import OLDEST
from loadgen.core.vllm.releases.rules import SchedulerRules
from loadgen.sim.engine.groups import CacheGroup, FullGroup, StateGroup


@dataclass(frozen=True, kw_only=True)
class HostTier:
    """The host memory to which KV is offloaded. It is stored, found and evicted in chunks of one group's blocks."""

    chunks: int
    chunk_blocks: int = 1
    chunk_s: float  # to copy one, either way
    chunk_pages: tuple[int, int] = (0, 0)  # the driver's copies that it takes to store one, and to load one


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    rules: SchedulerRules = OLDEST.scheduler

    # The cache. All groups draw on one pool, and a block serves one group.
    groups: tuple[CacheGroup, ...] = (FullGroup(block_size=16),)  # in vLLM's order, which sets that of eviction
    blocks: int  # as vLLM logs them: one is the null block, which no request gets
    prefix_caching: bool = True
    prefix_match_unit: int | None = None  # divides the block size; only hybrid models use it
    retention_interval: int | None = 0  # which states and windows are kept: 0 a prompt's last, None all, else multiples
    shared_prefix_checkpoint: bool = False  # --enable-mamba-shared-prefix-checkpoint
    host: HostTier | None = None

    # The scheduler.
    max_model_len: int
    max_num_seqs: int = 256  # or --max-num-active-seqs, where that is set
    token_budget: int = 2048  # --max-num-batched-tokens, or --max-num-scheduled-tokens where that is set
    in_flight_tokens: int = 4096  # --max-num-batched-tokens, times the steps that can be in flight at once
    chunked_prefill: bool = True
    long_prefill_threshold: int = 0  # 0: none
    adaptive_long_prefill: bool = False  # the threshold never falls below a fair share of the budget
    watermark: float = 0.0  # the share of the pool that admission leaves free
    reserve_full_prompt: bool = True  # --scheduler-reserve-full-isl
    async_scheduling: bool = True
    async_scheduling_depth: int = 2
    prefill_interval: int = 1  # while a request decodes, only one step in so many may hold a prefill
    cache_aware_window: int = 0  # so many waiting requests are admitted in the order of their hits...
    cache_aware_threshold: float = 0.5  # ...once this share of the pool is held
    max_loads: int | None = None  # --max-num-inflight-kv-loads
    max_loads_per_step: int | None = None  # --max-async-kv-loads-per-step

    # Speculation.
    draft_tokens: int = 0
    drafts_by_batch: tuple[int, ...] = ()  # by the number of requests in the step before, where the depth follows it
    draft_slots: int = 0  # of the token budget, that the drafter takes for each request in a step
    lookahead_tokens: int = 0  # slots for the drafter's own KV
    # The KV of MTP and EAGLE depends on the next token too. So either a hit gives up its last block, or...
    block_drop: bool = False
    hash_lookahead: int = 0  # ...a block's hash covers one token more

    # What follows from the above. These are fields because mypyc computes a `cached_property` anew at every use.
    block_size: int = field(init=False)  # the smallest of the groups', which vLLM reports
    state_groups: int = field(init=False)
    alignment: int = field(init=False)  # the fewest tokens that end a block in every group
    hash_unit: int = field(init=False)
    hits_inside_blocks: bool = field(init=False)
    match_unit: int = field(init=False)  # the grain of cache hits, in tokens
    export_alignment: int | None = field(init=False)
    steps_ahead: int = field(init=False)  # those in flight while the next is planned
    caches_on_output: bool = field(init=False)  # and not only when a step is planned

    def __post_init__(self) -> None:
        sizes = [group.block_size for group in self.groups]
        states = [group for group in self.groups if isinstance(group, StateGroup)]
        hash_unit = self.prefix_match_unit if self.prefix_match_unit and len(sizes) > 1 else gcd(*sizes)
        # Only recurrent layers call for hits inside blocks, and of the other kinds only full attention can serve them.
        coarse = {type(group) for group in self.groups if group.block_size > hash_unit}
        hits_inside_blocks = StateGroup in coarse and coarse <= {StateGroup, FullGroup}
        derived = {
            "block_size": min(sizes),
            "state_groups": len(states),
            "alignment": lcm(*sizes),
            "hash_unit": hash_unit,
            "hits_inside_blocks": hits_inside_blocks,
            "match_unit": hash_unit if hits_inside_blocks else lcm(*sizes),
            "export_alignment": states[0].export_alignment if states else None,
            "steps_ahead": self.async_scheduling_depth - 1 if self.async_scheduling else 0,
            "caches_on_output": self.async_scheduling
            or (self.draft_tokens > 0 and self.rules.caches_on_output_with_drafts)
            or (bool(states) and self.rules.caches_on_output_with_states),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    def blocks_for(self, context: int) -> int:
        """The most that vLLM expects one request of this length to hold."""
        return sum(group.most_blocks(context, self.in_flight_tokens) for group in self.groups)
