"""The forms in which models write tool calls, and which of vLLM's --tool-call-parser reads each."""

import re
from collections.abc import Collection
from typing import NamedTuple

SWALLOWED = "swallowed"  # in place of a form: a parser took the call out of the text, and could not read it

# By a pattern for the config's model_type or the model's name. The first match counts.
_BY_MODEL = {
    r"qwen3_5|qwen3\.[5-9]|qwen3.*coder|nemotron-3": "qwen3_coder",
    r"qwen|qwq|hermes": "hermes",
    r"llama-?4": "llama4_pythonic",
    r"llama-?3": "llama3_json",
    r"(mi[sx]|mini|dev|magi)s?tral": "mistral",
    r"glm_moe_dsa|glm-?(4\.7|5)": "glm47",
    r"glm4_moe|glm-?4\.[56]": "glm45",
    r"gpt.oss": "openai",
    r"gemma-?4": "gemma4",
    r"kimi-k3": "kimi_k3",
    r"kimi.k2": "kimi_k2",
    r"deepseek.v4\.?1": "deepseek_v41",
    r"deepseek.v4": "deepseek_v4",
    r"deepseek.v3\.?2": "deepseek_v32",
    r"deepseek.*v3\.1": "deepseek_v31",
    r"deepseek.v3": "deepseek_v3",
    r"minimax.m2": "minimax_m2",
}


class _Form(NamedTuple):
    pattern: str  # NAME stands for a tool's name
    parsers: tuple[str, ...]  # the first, unless the model's name points to another


_JSON_CALL = r"""["']name["']\s*:\s*["']NAME["']\s*,\s*["']%s["']\s*:"""

# The first match counts. A server drops special tokens from the text, so a form must also be known without them.
_FORMS = {
    "seed_xml": _Form(r"<seed:tool_call>\s*<function=", ("seed_oss",)),
    "qwen_xml": _Form(r"<function=[\w.-]+>\s*(<parameter=|</function>)", ("qwen3_coder",)),
    "minimax_xml": _Form(r"<minimax:tool_call>\s*<invoke", ("minimax_m2",)),
    "glm_xml": _Form(r"<tool_call>\s*[\w.-]+\s*(<arg_key>|</tool_call>)", ("glm45", "glm47")),
    "granite": _Form(r"<\|?tool_call\|?>\s*\[\s*\{", ("granite",)),
    "hermes": _Form(r"<tool_call>\s*\{", ("hermes",)),
    "harmony": _Form(r"\bto=functions\.\w", ("openai",)),
    "gemma": _Form(r"<\|tool_call>call:|(?<!\w)call:NAME\{", ("gemma4",)),
    "kimi": _Form(r"<\|tool_calls?(_section)?_begin\|>|functions\.NAME:\d+\s*\{", ("kimi_k2",)),
    "deepseek_v32": _Form(r"<.DSML.function_calls>", ("deepseek_v32",)),
    "deepseek_v4": _Form(r"<.DSML. ?(tool_calls|calls|invoke)", ("deepseek_v4", "deepseek_v41", "deepseek_v32")),
    "deepseek_v3": _Form(r"function<.tool▁sep.>", ("deepseek_v3",)),
    "deepseek_v31": _Form(r"<.tool▁calls?▁begin.>", ("deepseek_v31",)),
    "mistral": _Form(r"""\[TOOL_CALLS\]|(?<!\w)NAME(\[ARGS\])?\{\s*("\w+"\s*:|\})""", ("mistral",)),
    "phi": _Form(r"functools\[\s*\{", ("phi4_mini_json",)),
    "llama_json": _Form(r"<\|python_tag\|>|" + _JSON_CALL % "parameters", ("llama3_json",)),
    "json_list": _Form(r"\[\s*\{\s*" + _JSON_CALL % "arguments", ("xlam", "mistral")),
    "json": _Form(_JSON_CALL % "arguments", ("llama3_json", "hermes", "mistral")),
    "pythonic": _Form(r"(^|>)[ \t]*\[NAME\((\w+ ?=|\))|\ANAME\((\w+ ?=.*)?\)$", ("pythonic", "llama4_pythonic")),
    "other": _Form(
        r"""<(function=|(invoke|function) name=["']?)NAME\b|<[\w|:]{0,16}(tool|function)_calls?[\w|]{0,8}>\s*[\[{<]"""
        r"""|["'](name|tool|function)["']\s*:\s*["']NAME["']\s*,\s*["'](args|input|params)["']"""
        r"""|\}\s*,\s*["']name["']\s*:\s*["']NAME["']\s*\}|^Action: NAME\s+Action Input:""",
        (),
    ),
}


class WrittenCall(NamedTuple):
    form: str
    start: int


def written_call(text: str, tools: Collection[str] = ()) -> WrittenCall | None:
    """A call that stands in a reply's text. Without a marker it must name one of `tools`, where they are given."""
    names = "|".join(map(re.escape, tools)) or r"\w{1,64}"
    for name, form in _FORMS.items():
        if found := re.search(form.pattern.replace("NAME", f"(?:{names})"), text, re.MULTILINE):
            return WrittenCall(name, found.start())
    return None


def tool_parser(model: str, form: str | None = None) -> str | None:
    """What a model wrote says more than its name does, which a fine-tune or --served-model-name may have changed."""
    named = next((parser for pattern, parser in _BY_MODEL.items() if re.search(pattern, model.lower())), None)
    parsers = _FORMS[form].parsers if form in _FORMS else ()
    return parsers[0] if parsers and named not in parsers else named
