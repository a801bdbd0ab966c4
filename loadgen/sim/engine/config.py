"""All that vLLM's scheduler and KV cache know of a server. Models, cards and flags are resolved before this."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm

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

    # Speculation.
    draft_tokens: int = 0
    lookahead_tokens: int = 0  # slots for the drafter's own KV: `draft_tokens` for MTP and EAGLE, 0 for n-gram
    block_drop: bool = False  # MTP and EAGLE, unless disable_eagle_block_drop

    @cached_property
    def block_size(self) -> int:
        """The smallest of the groups', which vLLM reports."""
        return min(group.block_size for group in self.groups)

    @cached_property
    def state_groups(self) -> int:
        return sum(isinstance(group, StateGroup) for group in self.groups)

    def blocks_for(self, context: int) -> int:
        """The most that vLLM expects one request of this length to hold."""
        return sum(group.most_blocks(context, self.in_flight_tokens) for group in self.groups)

    @cached_property
    def alignment(self) -> int:
        """The fewest tokens that end a block in every group."""
        return lcm(*(group.block_size for group in self.groups))

    @cached_property
    def hash_unit(self) -> int:
        finest = gcd(*(group.block_size for group in self.groups))
        return (self.prefix_match_unit or finest) if len(self.groups) > 1 else finest

    @cached_property
    def hits_inside_blocks(self) -> bool:
        """Only recurrent layers call for such hits, and of the other kinds only full attention can serve them."""
        coarse = {type(group) for group in self.groups if group.block_size > self.hash_unit}
        return StateGroup in coarse and coarse <= {StateGroup, FullGroup}

    @cached_property
    def match_unit(self) -> int:
        """The grain of cache hits, in tokens."""
        return self.hash_unit if self.hits_inside_blocks else self.alignment

    @cached_property
    def export_alignment(self) -> int | None:
        return next((group.export_alignment for group in self.groups if isinstance(group, StateGroup)), None)
