"""Logs of two requests each, as Claude Code and Codex write them."""

import json

RULES = "You look after a seed library. Read a file before you change it, and say what you checked. " * 3
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
IMAGE = "iVBORw0KGgo="


def text(words, kind="text"):
    return {"type": kind, "text": words}


def claude_code(number, *, extras=False, reminder=False):
    """`extras` are what vLLM would refuse."""
    image = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}] * extras
    messages = [{"role": "user", "content": [text("Today is Monday."), text("Count the beans."), *image]}]
    if number:
        call = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "beans.csv"}}
        result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("runner,4"), *image]}
        messages += [
            {"role": "assistant", "content": [text("I will look."), call]},
            {"role": "user", "content": [result]},
        ]
        messages += [{"role": "system", "content": "Keep it short."}] * reminder
    tools = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}]
    return {
        "model": "logged",
        "max_tokens": 6,
        "system": [text(f"x-anthropic-billing-header: cch={number};"), text("You are an agent."), text(RULES)],
        "tools": tools + [{"type": "web_search_20250305", "name": "web_search"}] * extras,
        "messages": messages,
    }


def codex(number, *, extras=False):
    image = [{"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"}] * extras
    items = [{"type": "message", "role": "user", "content": [text("Count the beans.", "input_text"), *image]}]
    if number:
        secret = {"encrypted_content": "gAAAA"} if extras else {}
        items += [{"type": "web_search_call", "id": "ws_1", "status": "completed"}] * extras
        items += [
            {"type": "reasoning", "id": "rs_1", "summary": [text("Look first.", "summary_text")], **secret},
            {"type": "function_call", "call_id": "call_1", "name": "read", "arguments": '{"path":"beans.csv"}'},
            {"type": "function_call_output", "call_id": "call_1", "output": "runner,4"},
        ]
    tools = [{"type": "function", "name": "read", "description": "Read a file.", "parameters": SCHEMA}]
    return {"model": "logged", "max_output_tokens": 6, "instructions": RULES, "tools": tools, "input": items}


AGENTS = {"messages": claude_code, "responses": codex}


def write_log(folder, api, **options):
    usage = {"usage": {"output_tokens": 5}}
    lines = ({"request": AGENTS[api](number, **options), "response": usage} for number in range(2))
    (path := folder / f"{api}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
