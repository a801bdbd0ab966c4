"""vLLM's arithmetic between a pool's blocks and the `GPU KV cache size` in its log."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from loadgen.core.records import ServerInfo


@dataclass(frozen=True)
class KvPool:
    """vLLM logs `blocks ÷ blocks of one longest request × context`, so a running server shows all three."""

    blocks: int  # of each engine
    block_size: int
    context: int
    blocks_per_request: int
    engines: int = 1

    @classmethod
    def reported_by(cls, server: ServerInfo) -> Self | None:
        if not (server.blocks and server.block_size and server.max_model_len and server.kv_cache_tokens):
            return None
        per_request = round(server.blocks * server.max_model_len / server.kv_cache_tokens)
        blocks = server.blocks // server.engines
        return cls(blocks, server.block_size, server.max_model_len, per_request, server.engines)

    @property
    def tokens(self) -> int:
        return self.engines * int(self.blocks / self.blocks_per_request * self.context)

    @property
    def is_hybrid(self) -> bool:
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
