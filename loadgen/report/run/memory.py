"""Where a simulated card's memory goes."""

from loadgen.core.records import MemoryUse

_BASES = {"estimated": "estimated", "stated": "as the flags set it", "measured": "as in the recorded run"}


def memory_sentence(memory: MemoryUse) -> str:
    return (
        f"Of each card's {memory.card_gib:.1f} GiB, the weights take {memory.weights_gib:.1f}, overhead about "
        f"{memory.overhead_gib:.1f} and the KV cache {memory.kv_cache_gib:.1f} ({_BASES[memory.kv_cache_basis]}). "
        f"vLLM leaves {memory.unclaimed_gib:.1f} unused."
    )
