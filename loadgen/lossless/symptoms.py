"""What can be told from one reply by itself."""

import re
import unicodedata

from loadgen.lossless.recording import RecordedReply

LONGEST_PATTERN_CHARS = 120
SHORTEST_LOOP_CHARS = 24
LOOP_REPEATS = 4
GARBAGE_CHARS = 4

_RUN_OF_TOKEN_ZERO = "!" * 8  # the best of logits that are all NaN, in most vocabularies
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def is_right(reply: RecordedReply) -> bool:
    """Whether the known answer stands in the reply, and not as part of a longer word or number."""
    answer, text = (_THOUSANDS_SEPARATOR.sub("", text).casefold() for text in (reply.answer or "", reply.text))
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(answer)}(?!\w|\.\d*[1-9])", text))


def loops(reply: RecordedReply) -> bool:
    """Whether the reply was still repeating a short pattern when it was cut off."""
    text = _generated(reply)
    for period in range(1, LONGEST_PATTERN_CHARS + 1) if ran_out(reply) else ():
        span = max(SHORTEST_LOOP_CHARS, LOOP_REPEATS * period)
        if len(text) >= span and text[-span:-period] == text[period - span :]:
            return True
    return False


def is_garbage(reply: RecordedReply) -> bool:
    broken = sum(char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace()) for char in reply.text)
    return broken >= GARBAGE_CHARS or _RUN_OF_TOKEN_ZERO in _generated(reply)


def ran_out(reply: RecordedReply) -> bool:
    return reply.finish_reason in ("length", "repetition")


def _generated(reply: RecordedReply) -> str:
    """A parser may have kept reasoning or a tool call out of the text."""
    return reply.text or "".join(token.text or "" for token in reply.tokens)
