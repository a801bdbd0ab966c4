"""The second tier of the cache, in host memory: vLLM's OffloadingConnector."""
