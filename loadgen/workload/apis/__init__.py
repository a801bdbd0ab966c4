"""The APIs through which agents call models: chat completions, Anthropic's Messages and OpenAI's Responses.

Each has one module, which the client, `capture`, the log readers and the stand-in share. As in vLLM, the other two are
translated to and from chat messages.
"""
