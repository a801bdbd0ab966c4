"""Conversations through the openai and anthropic SDKs and openai-agents. Prints the usage that each reply gave them.

Usage: sdk_agents.py URL MODEL, in an environment with those three packages.
"""

import json
import sys

import agents
import anthropic
import openai

URL, MODEL = sys.argv[1:]
RULES = "You answer questions about a warehouse of marmalade. Be brief, and never guess a number. " * 7  # over a block
QUESTIONS = ("How many jars are there?", "And how many lids?")
TOKENS = 4

agents.set_tracing_disabled(True)
gpt = openai.OpenAI(base_url=f"{URL}/v1", api_key="sk-marmalade", max_retries=0)
claude = anthropic.Anthropic(base_url=URL, api_key="sk-marmalade", max_retries=0)
usages = []


def chat(history, stream):
    ask = {"model": MODEL, "messages": [{"role": "system", "content": RULES}, *history], "max_tokens": TOKENS}
    if stream:
        with gpt.chat.completions.stream(**ask, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = gpt.chat.completions.create(**ask)
    usages.append((reply.usage.prompt_tokens, reply.usage.completion_tokens))
    return reply.choices[0].message.content


def responses(history, stream):
    reply = gpt.responses.create(
        model=MODEL, instructions=RULES, input=history, max_output_tokens=TOKENS, stream=stream
    )
    reply = list(reply)[-1].response if stream else reply
    usages.append((reply.usage.input_tokens, reply.usage.output_tokens))
    return reply.output_text


def messages(history, stream):
    ask = {"model": MODEL, "system": RULES, "messages": history, "max_tokens": TOKENS}
    claude.messages.count_tokens(model=MODEL, messages=history)
    if stream:
        with claude.messages.stream(**ask) as events:
            reply = events.get_final_message()
    else:
        reply = claude.messages.create(**ask)
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    usages.append((usage.input_tokens + cached, usage.output_tokens))
    return "".join(block.text for block in reply.content)


@agents.function_tool
def count_jars(full: bool) -> str:
    """Count the full jars, or the empty ones."""
    return "There are 42."


for dialect in (chat, responses, messages):
    for stream in (False, True):
        history = []
        for question in QUESTIONS:
            history.append({"role": "user", "content": f"{dialect.__name__} {stream}: {question}"})
            history.append({"role": "assistant", "content": dialect(history, stream)})

for kind in (agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel):
    clerk = agents.Agent(
        name="clerk",
        instructions=RULES,
        tools=[count_jars],
        model=kind(MODEL, openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="sk-marmalade", max_retries=0)),
        model_settings=agents.ModelSettings(tool_choice="required", temperature=0, max_tokens=60),
    )
    try:
        result = agents.Runner.run_sync(clerk, f"{kind.__name__}: {QUESTIONS[0]}", max_turns=2)
    except agents.MaxTurnsExceeded as stop:  # so small a model may never stop calling tools
        result = stop.run_data
    usages += [(reply.usage.input_tokens, reply.usage.output_tokens) for reply in result.raw_responses]

print(json.dumps(usages))
