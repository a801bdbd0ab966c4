"""From a model, a card and flags to the server that vLLM would start."""
