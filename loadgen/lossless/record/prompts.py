"""What is asked: short questions with known answers, a user's own, open questions, and a text to score."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from string import ascii_uppercase, digits
from typing import Annotated

from msgspec import Meta, Struct

from loadgen.core.errors import InputError
from loadgen.core.records import Positive
from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.messages import Message
from loadgen.workload.plain import WORDS
from loadgen.workload.traces.chat_format import Tools, tool_schemas, turn_of
from loadgen.workload.traces.records import Record, read_records

OWN_PROMPT_TOKENS = 512


class Question(Struct, kw_only=True):
    messages: Sequence[Message]
    max_tokens: int
    tools: Sequence[Message] = ()
    answer: str | None = None


class _OwnPrompt(Struct):
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: Tools = None
    answer: str | int | float | None = None
    max_tokens: Positive | None = None


def ask(text: str, max_tokens: int, answer: str | None = None) -> Question:
    return Question(messages=[{"role": "user", "content": text}], max_tokens=max_tokens, answer=answer)


def short_question(seed: int, number: int, max_tokens: int) -> Question:
    """Most have the model copy from its prompt: drafts are accepted there, and a slip cannot pass for a choice."""
    question, answer = _KINDS[number % len(_KINDS)](Random(f"{seed}/question/{number}"))
    return ask(question, max_tokens, answer)


def open_question(seed: int, number: int, max_tokens: int) -> Question:
    """A healthy reply ends well before `max_tokens`."""
    first, second, third = Random(f"{seed}/open/{number}").sample(WORDS, 3)
    return ask(f"In about {max_tokens // 4} words, describe a scene with: {first}, {second}, {third}.", max_tokens)


def own_prompts(path: Path, limit: int) -> list[Question]:
    probes = [_own_prompt(record) for record in islice(read_records(path), limit)]
    if not probes:
        raise InputError(f'{path} holds no prompts. Write one a line, as {{"prompt": "...", "answer": "..."}}.')
    return probes


def scored_text() -> str:
    """Plain prose of some 4,000 tokens. A model finds it easy, so that wrong scores stand out."""
    rng = Random("scored text")
    days = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
    places = ("market", "station", "river", "school", "harbour", "village", "library", "bridge")
    errands = ("buy some bread", "meet an old friend", "post a letter", "look at the boats", "ask for the time")
    skies = ("the sun was shining", "it began to rain", "the wind was cold", "the streets were quiet")
    return " ".join(
        f"On {days[number % len(days)]} we walked to the {rng.choice(places)} to {rng.choice(errands)}. "
        f"On the way home {rng.choice(skies)}, and we stopped near the {rng.choice(places)}."
        for number in range(140)
    )


def _own_prompt(record: Record) -> Question:
    own = record.read(_OwnPrompt)
    if (own.prompt is None) == (own.messages is None):
        raise record.fault('give either "prompt" or "messages".')
    turns = [turn_of(message, record) for message in own.messages or [ChatMessage("user", own.prompt)]]
    if any(turn.lost_parts for turn in turns):
        raise record.fault("only text can be asked. Remove its images and other parts.")
    if turns[-1].role == "assistant":
        raise record.fault('its messages end on a reply. Remove that, or give it as the "answer".')
    answer = int(own.answer) if isinstance(own.answer, float) and own.answer.is_integer() else own.answer
    return Question(
        messages=[turn.as_sent() for turn in turns],
        tools=tool_schemas(own.tools, record),
        max_tokens=own.max_tokens or OWN_PROMPT_TOKENS,
        answer=None if answer is None else str(answer).strip() or None,
    )


def _number(rng: Random, length: int) -> str:
    return str(rng.randrange(10 ** (length - 1), 10**length))


def _identifier(rng: Random) -> str:
    return "-".join("".join(rng.choices(ascii_uppercase + digits, k=4)) for _ in range(3))


def _copy_number(rng: Random) -> tuple[str, str]:
    number = _number(rng, rng.randint(10, 18))
    return f"Repeat this number exactly, and say nothing else: {number}", number


def _copy_identifier(rng: Random) -> tuple[str, str]:
    identifier = _identifier(rng)
    return f"Repeat this identifier exactly, and say nothing else: {identifier}", identifier


def _arithmetic(rng: Random) -> tuple[str, str]:
    first, second = (int(_number(rng, rng.randint(2, 5))) for _ in range(2))
    return f"What is {first} + {second}? Reply with the number alone.", str(first + second)


def _extraction(rng: Random) -> tuple[str, str]:
    codes = {name: _number(rng, 8) for name in rng.sample(WORDS, rng.randint(3, 6))}
    wanted = rng.choice(list(codes))
    listing = "\n".join(f"{name}: {code}" for name, code in codes.items())
    return f"{listing}\nWhich code belongs to {wanted}? Reply with the code alone.", codes[wanted]


_KINDS: tuple[Callable[[Random], tuple[str, str]], ...] = (_copy_number, _copy_identifier, _arithmetic, _extraction)
