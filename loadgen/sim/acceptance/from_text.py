"""What n-gram and suffix speculation would get accepted, if the model gave the replies in a workload's text."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import ceil

from loadgen.core.errors import InputError
from loadgen.core.vllm.server_settings import Speculation
from loadgen.sim.acceptance.lookups import Lookup, NgramLookup, SuffixLookup
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.sizing.server import Server
from loadgen.workload.conversation import TextSample, TextStep
from loadgen.workload.messages import Message

USUAL_NGRAM = 5
MOST_BYTES = 2**21  # of distinct messages
MOST_REPLY_BYTES = 100_000  # that are drafted for, from replies spread evenly over those messages
MOST_STEPS_OF_A_REPLY = 4000
LEAST_TOKENS = 200
COUNTING_ERROR = 1.25  # a server's count that exceeds ours by more holds reasoning that was not logged
_START, _END = "\0", "\1"


def rates_from_text(server: Server, sample: Callable[[], TextSample]) -> DraftRates | None:
    """None where the server drafts in another way, or the text is too short or no fair stand-in."""
    drafter, config = server.drafter, server.model.settings.speculative_config
    if config is None or not drafter.kind.is_lookup or drafter.synthetic_rates:
        return None
    lookup, text = _lookup(str(drafter.method), config), sample()
    if text.is_scripted and isinstance(lookup, SuffixLookup):
        return None
    rates = accepted_rates(lookup, drafter.tokens, text)
    return DraftRates(rates, "from_text") if rates else None


def _lookup(method: str, config: Speculation) -> Lookup:
    if method == "suffix":
        remembers = bool(config.suffix_decoding_max_cached_requests and config.suffix_decoding_corpus_tokens)
        return SuffixLookup(config.suffix_decoding_max_tree_depth, remembers=remembers)
    least = config.prompt_lookup_min or config.prompt_lookup_max or USUAL_NGRAM
    if least > (most := config.prompt_lookup_max or least):
        raise InputError(f"prompt_lookup_min is {least}, and vLLM takes none over prompt_lookup_max, which is {most}.")
    return NgramLookup(least, most)


def accepted_rates(lookup: Lookup, drafts: int, sample: TextSample) -> tuple[float, ...] | None:
    steps, tokens = list(_within_budget(sample.conversations)), _Tokens(sample.split)
    stride = ceil(sum(len(step.reply) for step in steps) / MOST_REPLY_BYTES)
    passed = Counter[int]()  # steps, by how many of their drafts passed
    for number, step in enumerate(steps):
        header, reply = tokens.of(step.reply)
        if number % stride == stride // 2:
            prompt = "".join(part for message in step.prompt for part in tokens.of(message)) + header
            passed.update(_verified(lookup, prompt + reply, len(prompt), drafts))
            if (step.output_tokens or 0) > COUNTING_ERROR * len(reply):
                passed[0] += (step.output_tokens or 0) - len(reply)
        lookup.finish(header + reply, len(header))
    if sum((count + 1) * times for count, times in passed.items()) < LEAST_TOKENS:
        return None
    at_least = (sum(times for count, times in passed.items() if count > place) for place in range(drafts))
    return tuple(round(times / passed.total(), 4) for times in at_least)


def _verified(lookup: Lookup, text: str, start: int, drafts: int) -> Iterator[int]:
    """How many drafts pass in each step. The prefill gives the first token, and the last one fills empty drafts."""
    end = start + 1
    for _ in range(MOST_STEPS_OF_A_REPLY):
        if end >= len(text):
            return
        drafted = lookup.draft(text, end, drafts).ljust(drafts, text[end - 1])
        while not text.startswith(drafted, end):
            drafted = drafted[:-1]
        yield len(drafted)
        end += len(drafted) + 1


def _within_budget(conversations: Sequence[Sequence[TextStep]]) -> Iterator[TextStep]:
    seen, size = set[bytes](), 0
    for step in (step for steps in conversations for step in steps):
        new = {step.reply, *step.prompt} - seen
        if (size := size + sum(map(len, new))) > MOST_BYTES and seen:
            return
        seen |= new
        yield step


class _Tokens:
    def __init__(self, split: Callable[[str], Sequence[object]]) -> None:
        self._split = split
        self._characters: dict[object, str] = {}
        self.of = cache(self._of)

    def _of(self, message: bytes) -> tuple[str, str]:
        header, body = (self._encoded(text) for text in _as_templated(message))
        return _START + header, body + _END

    def _encoded(self, text: str) -> str:
        known = self._characters
        return "".join(known.get(token) or known.setdefault(token, chr(len(known) + 2)) for token in self._split(text))


def _as_templated(part: bytes) -> tuple[str, str]:
    """A message's header and its body, as a ChatML template with calls in JSON would lay them out."""
    message: Message | list[Message] = json.loads(part)
    if isinstance(message, list):
        return "system\n", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in message)
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    calls = (call["function"] for call in message.get("tool_calls") or ())
    texts = (
        reasoning,
        message.get("content"),
        *(
            f'<tool_call>\n{{"name": "{call["name"]}", "arguments": {call["arguments"]}}}\n</tool_call>'
            for call in calls
        ),
    )
    return f"{message.get('role', 'system')}\n", "\n".join(text for text in texts if text and isinstance(text, str))
