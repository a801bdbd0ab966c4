"""The KV cache on the GPU: one pool of blocks, and the rules of each kind of group."""
