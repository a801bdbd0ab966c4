"""vLLM's arithmetic from a card's memory to blocks, and from blocks to the KV size in its log."""

from dataclasses import dataclass
from math import ceil

from loadgen.core.vllm.kv_pool import KvPool
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.graphs import Graphs
from loadgen.sim.sizing.model import Model

GIB = 2**30

# vLLM measures these as it starts. docs/reference/simulator.md says where each estimate comes from.
RUNTIME_BYTES = 1.9 * GIB  # kernels, library workspaces and the allocator's slack
GRAPH_POOL_BYTES = 0.2 * GIB
GRAPH_LAYER_BYTES = 2**16  # each layer in each captured size
DRAFT_TOKEN_BYTES = 0.06 * GIB  # buffers to verify each drafted position
DRAFT_MODEL_BYTES = 0.13 * GIB  # a draft layer's own buffers and graphs
LOGIT_BYTES = 6  # in 16 bits, and the sampler's copy in 32


@dataclass(frozen=True)
class CacheLayout:
    """Layers are dealt into groups of equal size. All groups draw on one pool, and a block serves one group."""

    block_size: int
    block_bytes: int
    attention_groups: int
    state_groups: int
    state_blocks: int  # the most that vLLM expects one request to hold, over all state groups

    def blocks_for(self, context: int) -> int:
        return self.attention_groups * ceil(context / self.block_size) + self.state_blocks

    def pool(self, blocks: int, context: int) -> KvPool:
        return KvPool(blocks, self.block_size, context, self.blocks_for(context))

    def longest_context(self, blocks: int) -> int:
        """One block of the pool is the null block, which no request gets."""
        return max(0, (blocks - 1 - self.state_blocks) // self.attention_groups * self.block_size)


def lay_out_cache(model: Model, drafter: Drafter) -> CacheLayout:
    settings = model.settings
    attention_layers = model.attention_layers + drafter.layers
    block_size = settings.block_size or 16
    if not model.state_layers:
        return CacheLayout(block_size, attention_layers * block_size * model.kv_bytes, 1, 0, 0)
    unit = max(16, block_size)  # a block grows by this until one layer's page holds one layer's state
    block_size = unit * ceil(model.state_bytes(drafter.tokens) / (unit * model.kv_bytes))
    fewer, more = sorted((attention_layers, model.state_layers))
    group_size = more if more < 1.5 * fewer else fewer
    state_groups = ceil(model.state_layers / group_size)
    return CacheLayout(
        block_size=block_size,
        block_bytes=group_size * block_size * model.kv_bytes,
        attention_groups=ceil(attention_layers / group_size),
        state_groups=state_groups,
        state_blocks=state_groups * (1 + settings.enable_prefix_caching + drafter.tokens),
    )


def weight_bytes(model: Model, drafter: Drafter) -> float:
    """`Model loading took`. The drafter shares the model's embedding and head."""
    return model.weight_bytes + drafter.layers * drafter.layer.bytes


def overhead_bytes(model: Model, drafter: Drafter, graphs: Graphs, max_num_seqs: int, token_budget: int) -> float:
    """What is neither weights nor KV cache. The forward pass and the sampler do not peak together."""
    forward = token_budget * model.activation_bytes
    sampler = min(token_budget, max_num_seqs * (1 + drafter.tokens)) * model.keys.vocab_size * LOGIT_BYTES
    captured = GRAPH_POOL_BYTES + len(graphs.sizes) * len(model.layer_kinds) * GRAPH_LAYER_BYTES if graphs.sizes else 0
    drafting = drafter.tokens * DRAFT_TOKEN_BYTES + drafter.layers * DRAFT_MODEL_BYTES
    return RUNTIME_BYTES + max(forward, sampler) + captured + drafting
