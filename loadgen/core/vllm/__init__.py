"""vLLM's own vocabulary: its flags, its counters and its KV size."""
