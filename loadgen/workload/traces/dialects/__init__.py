"""The three APIs in which agents call models: chat completions, Anthropic's Messages and Responses."""
