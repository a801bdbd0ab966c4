"""The rules of vLLM that only some releases have. Each names the release that began or ended it."""

from dataclasses import dataclass

from loadgen.core.vllm.releases.versions import since, until


@dataclass(frozen=True, kw_only=True)
class SchedulerRules:
    # Scheduling
    takes_back_drafts_past_the_end: bool = since("0.33")  # those that pass after a reply's last token are not computed
    threshold_needs_chunked_prefill: bool = since("0.34")  # --long-prefill-token-threshold
    prefill_interval: bool = since("0.33")  # --prefill-schedule-interval works on a single engine
    prefill_interval_from_last_prefill: bool = until("0.35")  # and not from the engine's first step

    # What is cached, and when. With async scheduling, output is always cached as soon as it is read.
    caches_on_output_with_drafts: bool = since("0.33")
    caches_on_output_with_states: bool = since("0.34")
    keeps_block_before_junction: bool = since("0.33")  # with the block drop
    keeps_prompt_end: bool = since("0.35")  # the state or window there, and not only the one before its last token
    takes_idle_match_unit: bool = until("0.35")  # a --prefix-match-unit in which no hit can end

    # Recurrent states
    retains_states_at_intervals: bool = until("0.36")
    caches_checkpoint_again: bool = until("0.33")  # in every step that rounds down to it, so that hits on it wait
    shared_prefix_checkpoint_needs_eagle: bool = until("0.35")
    junction_cut_from_chunk_start: bool = until("0.35")  # it is a whole number of blocks from there, and not from 0
    decode_resume_state: bool = since("0.35")  # the last state of a reply is held, and cached when the request is freed
    decode_resume_state_outlasts_gaps: bool = since("0.36")  # it is held until there is another to replace it
    deprioritizes_superseded_states: bool = since("0.35")
    skips_mid_block_states: bool = since("0.35")  # a slot that a chunk left in mid-block is not cached as a full one
    exports_into_resumed_slot: bool = since("0.35")
    exports_to_own_block: bool = since("0.36")  # and not into the slot before the chunk's last
    unmaterialized_blocks: bool = since("0.36")  # a hit waits for blocks that this step writes, not for their hashes
    counts_loaded_state: bool = since("0.36")  # admission counts the state from the host beside the one that follows

    # The host tier: what is stored
    host_ranks_by_request: bool = since("0.33")  # until a request ends, its chunks are as old as its first access
    host_offers_again_after_preemption: bool = since("0.33")
    host_needs_every_kept_block: bool = since("0.33")  # to store a chunk, and not only its last block
    host_skips_chunk_loaded_in_part: bool = until("0.35")
    host_skips_drafters_last_window: bool = until("0.35")
    host_stores_only_the_prompts_tail: bool = since("0.35")  # and not a junction's
    host_stores_in_part: bool = since("0.35")  # as much as there is room for
    host_takes_hits_for_reuse: bool = until("0.36")  # a window's block is not stored once another request has hit it
    host_drains_ended_requests: bool = since("0.36")

    # The host tier: what is found
    host_tails_with_block_drop: bool = since("0.33")
    host_finds_junctions: bool = since("0.34")  # where full attention reaches further. It looks for tails up to there
    host_finds_junctions_on_retry: bool = since("0.35")  # if full attention's first answer had to wait for a store
    host_waits_for_broken_tails: bool = until("0.35")  # of which a group is being stored, and another missing
    host_commits_hits: bool = since("0.36")  # it finds a hit first, and then waits for the chunks that it would load


@dataclass(frozen=True, kw_only=True)
class SizingRules:
    # Starting
    model_runner_v1: bool = until("0.34")
    marlin_input_dtype: bool = until("0.34")  # the variable VLLM_MARLIN_INPUT_DTYPE
    hybrid_needs_chunked_prefill: bool = until("0.35")  # with prefix caching

    # Memory and CUDA graphs
    extensible_cache: bool = since("0.34")  # it is sized after warm-up, from the memory that is then free
    compiler_in_peak: bool = until("0.36")  # what torch.compile takes counts among the profiled activations
    breakable_qwen3_5_graphs: bool = since("0.34")  # it has fused kernels of its own, and no torch.compile
    split_graph_sizes: bool = since("0.34")  # prefills are captured by their tokens, and decodes by their requests

    # Blocks and groups
    fa4_fixed_page: bool = until("0.35")  # FlashAttention 4 on Blackwell has pages of 128 tokens for heads of 256
    shared_mamba_block_size: bool = since("0.35")  # also for a pipeline stage that has no attention layer
    groups_by_heads: bool = until("0.35")  # layers whose heads differ never share a group

    # Draft heads. A block's hash also covers the token that a head reads ahead. Where not, a hit drops a block.
    lookahead_block_hashes: bool = since("0.33")
    lookahead_hashes_with_offload: bool = since("0.34")  # by vLLM's own connector
    lookahead_hashes_with_lmcache: bool = since("0.35")
    marks_draft_layers: bool = since("0.33")  # before, only MTP's last layer was known, by its place
    gqa_draft_grouping: bool = since("0.34")  # Kimi K3 groups a head without latent attention apart from its own layers
    block_fits_draft_page: bool = since("0.35")  # a hybrid's block is sized by the head's KV, if that is wider
    windowed_drafts_follow: bool = since("0.35")  # a head's windowed layers do not set the groups' size
    chunked_attention_with_eagle: bool = since("0.35")  # before, a head turned the hybrid manager off for it

    # Prefill kernels that can export a state from inside a chunk
    flashinfer_gdn_checkpoints: bool = since("0.33")
    flashinfer_gdn_checks_heads: bool = since("0.35")  # it is chosen only for keys and values of 128
    triton_checkpoints: bool = since("0.35")  # GatedDeltaNet's and Kimi's

    # --use-replayssm
    mamba2_replayssm: bool = since("0.34")  # with the default backend and model runner
    mamba2_replayssm_drafts: bool = since("0.35")
    gdn_replayssm: bool = since("0.35")
    gdn_replayssm_drafts: bool = since("0.36")
    gdn_ring_in_state_dtype: bool = since("0.36")  # and before that in the model's
    ring_trackers_in_page: bool = since("0.36")

    # Attention kernels.
    triton_splits_drafts: bool = since("0.33")  # it splits the context for a few query tokens too, and not only for one
    flashinfer_verifies_in_graphs: bool = since("0.33")  # on Ampere and Ada, where drafts made it fall to piecewise
    flashinfer_image_prefix: bool = since("0.35")
    fa4_reads_fp8_on_hopper: bool = since("0.36")


@dataclass(frozen=True, kw_only=True)
class DraftingRules:
    checkpoint_overrules_method: bool = until("0.34")  # mtp or draft_model. Later, a method that it belies is refused
    async_ngram: bool = since("0.33")
    suffix_on_gpu: bool = since("0.34")  # before, Arctic Inference drafted on the host
    assistant_reads_ahead: bool = until("0.35")  # Gemma's has no KV, and was taken for any other MTP

    # DFlash and DSpark
    block_heads_read_ahead: bool = until("0.33")
    block_heads_take_budget: bool = until("0.33")  # later, the budget only limits the number of requests
    block_heads_rest_at_depth_0: bool = since("0.33")
    block_heads_keep_only_tails: bool = since("0.35")  # their windows have a cache manager of their own

    # A separate draft model
    draft_model_limits_context: bool = since("0.33")
    draft_model_graphs: bool = since("0.34")
    draft_model_follows_depth: bool = since("0.34")


@dataclass(frozen=True, kw_only=True)
class MetricRules:
    """What only some releases' /metrics pages have."""

    verified_tokens: bool = since("0.35")


@dataclass(frozen=True, kw_only=True)
class ApiRules:
    """What only some releases' Messages and Responses APIs do."""

    messages_min_tokens: bool = since("0.34")
    responses_min_tokens: bool = since("0.36")
    responses_end_incomplete: bool = since("0.33")  # before, the last event was `completed` at the length limit too
