"""All that vLLM's scheduler and KV cache know of a server. Models, cards and flags are resolved before this."""

from dataclasses import dataclass

from loadgen.sim.engine.groups import CacheGroup, FullGroup, StateGroup


class _FromCounts(tuple[CacheGroup, ...]):
    """Groups that were worked out from the counts, which `replace` may change."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    # The cache. All groups draw on one pool, and a block serves one group.
    groups: tuple[CacheGroup, ...] = ()  # in vLLM's order, which sets the order of eviction
    block_size: int = 16  # the smallest of the groups', which vLLM reports
    blocks: int  # as vLLM logs them: one is the null block, which no request gets
    attention_groups: int = 1
    state_groups: int = 0  # of recurrent layers; 0 for a dense model
    states_first: bool = True  # whether the model's first layer is recurrent, which sets the order of eviction
    prefix_caching: bool = True
    prefix_match_unit: int | None = None  # divides the block size; only hybrid models use it
    retention_interval: int | None = 0  # states kept besides a prompt's last: 0 none, None all, else its multiples
    shared_prefix_checkpoint: bool = False  # --enable-mamba-shared-prefix-checkpoint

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

    def __post_init__(self) -> None:
        full = (FullGroup(block_size=self.block_size),) * self.attention_groups
        state = StateGroup(block_size=self.block_size, cached=self.prefix_caching, scratch_blocks=self.draft_tokens)
        states = (state,) * self.state_groups
        given = () if isinstance(self.groups, _FromCounts) else self.groups
        groups = given or _FromCounts(states + full if self.states_first else full + states)
        state_groups = sum(isinstance(group, StateGroup) for group in groups)
        vars(self).update(
            groups=groups,
            block_size=min(group.block_size for group in groups),
            state_groups=state_groups,
            attention_groups=len(groups) - state_groups,
            states_first=isinstance(groups[0], StateGroup),
        )

    def blocks_for(self, context: int) -> int:
        """The most that vLLM expects one request of this length to hold."""
        return sum(group.most_blocks(context, self.in_flight_tokens) for group in self.groups)
