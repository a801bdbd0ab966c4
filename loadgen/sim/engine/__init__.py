"""vLLM's scheduler and KV cache, stepped from outside."""
