"""vLLM's arithmetic between a pool's blocks and the `GPU KV cache size` in its log."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from loadgen.core.records import ServerInfo


@dataclass(frozen=True)
class KvPool:
    """vLLM logs `blocks ÷ blocks of one longest request × context`, so a running server shows all three."""

    blocks: int  # of each engine
    block_size: int  # of the layers that keep the whole context
    context: int
    blocks_per_request: int
    engines: int = 1
    has_states: bool = False  # of recurrent layers

    @classmethod
    def reported_by(cls, server: ServerInfo) -> Self | None:
        if not (server.blocks and server.block_size and server.max_model_len and server.kv_cache_tokens):
            return None
        per_request = round(server.blocks * server.max_model_len / server.kv_cache_tokens)
        blocks = server.blocks // server.engines
        full = server.cache_config.get("effective_attention_block_size", "")
        pool = cls(blocks, int(full) if full.isdecimal() else server.block_size, server.max_model_len, per_request)
        labelled = server.cache_config.get("mamba_block_size")  # older servers and runs have no such label
        has_states = pool.has_several_groups if labelled is None else labelled != "None"
        return replace(pool, engines=server.engines, has_states=has_states)

    @property
    def tokens(self) -> int:
        return self.engines * int(self.blocks / self.blocks_per_request * self.context)

    @property
    def has_several_groups(self) -> bool:
        return self.blocks_per_request > ceil(self.context / self.block_size)

    def at_context(self, context: int) -> Self:
        """Exact where only one group of layers keeps the whole context, and otherwise a first guess."""
        more = ceil(context / self.block_size) - ceil(self.context / self.block_size)
        return replace(self, context=context, blocks_per_request=max(1, self.blocks_per_request + more))

    def most_blocks_within(self, tokens: int) -> int:
        blocks = (tokens // self.engines + 1) * self.blocks_per_request // self.context + 1
        while replace(self, blocks=blocks).tokens > tokens:
            blocks -= 1
        return blocks
