"""The ways in which reuse is lost, each with its cure."""

from typing import NamedTuple

from loadgen.core.errors import InputError, suggest


class Reason(NamedTuple):
    cause: str
    what: str  # follows "because"; `{}` is where it says how often
    cure: str


_MOVE_IT = "Move it to the last message."
_APPEND = "Only append, or rewrite rarely and much at a time."

SALT = Reason(
    "cache_salt", "the `cache_salt` changes from request to request", "Give each user or tenant one salt, and keep it."
)
TOOLS_REORDERED = Reason("tools_changed", "the same tools come in another order {}", "Sort them by name.")
TOOLS_RESPELT = Reason("tools_changed", "the tools' JSON is written in another order {}", "Write it with sorted keys.")
TOOLS_CHANGED = Reason(
    "tools_changed", "the tools change {}", "Send the same tools every time, and narrow the choice with `tool_choice`."
)
SYSTEM_CHANGED = Reason("system_changed", "the system prompt changes {}", _MOVE_IT)
SYSTEM_OF_EACH_TASK = Reason("system_changed", "each task has a system prompt of its own", _MOVE_IT)
BILLING_HEADER = Reason(
    "system_changed",
    "Claude Code's billing header changes the system prompt {}",
    "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0, or send it straight to /v1/messages of a recent vLLM, which drops it.",
)
RESULTS_MASKED = Reason("history_rewritten", "old tool results are masked or shortened {}", _APPEND)
REASONING_DROPPED = Reason(
    "history_rewritten", "the reasoning of earlier replies is dropped {}", "Send it back every time, or never."
)
JSON_RESPELT = Reason(
    "history_rewritten",
    "earlier messages are written again with other spacing or another order of JSON keys {}",
    "Send each message back as it was first sent.",
)
COMPACTED = Reason(
    "history_rewritten", "old messages are dropped or compacted to a summary {}", "Cut rarely, and much at a time."
)
MEDIA_DROPPED = Reason("history_rewritten", "old images are dropped or replaced {}", _APPEND)
MESSAGE_EDITED = Reason("history_rewritten", "an earlier message is edited {}", _APPEND)
PROMPT_CHANGED = Reason("history_rewritten", "the prompt departs from the one before it {}", _APPEND)
SHORT_PREFIX = Reason(
    "short_prefix",
    "what prompts share is shorter than one block",
    "Put more of what they share first, or use a smaller block if the model allows one.",
)

EVICTED = Reason(
    "eviction",
    "the server had evicted them {}, while the conversation was away",
    "Give the KV cache more room, offload it, or run fewer agents at once. With replicas, check the routing too.",
)
OTHER_REPLICA = Reason(
    "other_replica", "the request went to another replica {}", "Route each conversation to one replica."
)
DROPPED_BLOCK = Reason(
    "dropped_block",
    "the server computes the last cached block again {}, as it does with MTP or EAGLE up to vLLM 0.32",
    "Compare the rates with and without speculation: `loadgen plan` does.",
)
LARGE_BLOCKS = Reason(
    "large_blocks",
    "the server matches only whole blocks, and its own are larger",
    "On a hybrid model, vLLM's --prefix-match-unit matches in smaller units.",
)
NEVER_CACHED = Reason("caching_off", "the server never reported a hit", "Start it with --enable-prefix-caching.")
MODEL_CHANGED = Reason(
    "model_changed",
    "the conversation moves to another model {}, and two models share no cache",
    "Keep each conversation on one model.",
)
SYSTEM_MERGED = Reason(
    "template",
    "a system message is added after the first {}, and the server or its chat template moves it to the top",
    "Send it as part of a user's message.",
)
REASONING_STRIPPED = Reason(
    "template",
    "the chat template drops earlier reasoning when a new question comes {}",
    "Use a template that keeps it, or the option for that in `chat_template_kwargs`.",
)
UNEXPLAINED = Reason(
    "unexplained",
    "the server found less than expected {}, and the log shows no cause",
    "Look for a gateway or a chat template that rewrites prompts, for replicas, and for traffic outside the log.",
)
NO_TEXT = Reason(
    "unexplained",
    "the server found less than expected {}, and without its text the log cannot tell why",
    "Log whole requests, or put `loadgen capture` before the server.",
)

MENDABLE = ("system_changed", "tools_changed", "history_rewritten", "cache_salt")


def setting_changed(name: str) -> Reason:
    what = f"the request's `{name}` changes {{}}, and the chat template writes it into the prompt"
    return Reason("setting_changed", what, "Keep it the same throughout a conversation.")


def causes_named(mend: str | None) -> frozenset[str]:
    """The value of --mend."""
    names = frozenset(name.strip() for name in mend.split(",")) if mend else frozenset()
    if unknown := names - {*MENDABLE, "all"}:
        raise InputError(
            f"--mend {min(unknown)} is no cause that can be mended. {suggest(min(unknown), [*MENDABLE, 'all'])}"
        )
    return frozenset(MENDABLE) if "all" in names else names
