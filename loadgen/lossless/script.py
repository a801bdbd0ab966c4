"""Everything that a recording asks, fixed by its seed and limit and never by the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from math import ceil
from pathlib import Path
from random import Random
from string import ascii_uppercase, digits
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from loadgen.core.errors import InputError, require_range
from loadgen.core.records import Positive
from loadgen.lossless.recording import Material, Part
from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.messages import Message
from loadgen.workload.plain import WORDS
from loadgen.workload.suite.families import Suite
from loadgen.workload.traces.calls import Tools, tool_schemas, turn_of
from loadgen.workload.traces.records import Record, read_records

OWN_PROMPT_TOKENS = 512

DEFAULT_LIMIT = 400
MAX_LIMIT = 10_000
BACKGROUND = 16
PROBES_AT_ONCE = 8  # beside the background
CONCURRENCIES = (1, 2, 4, 8, 16)

# A CUDA graph serves prompts up to its size, so each size is scored with the length after it.
# The second number is the least limit at which a size is worth its time.
GRAPH_SIZES = ((64, 100), (128, 20), (256, 1), (448, 100), (512, 1), (1024, 100), (2048, 200))


class Question(Struct, kw_only=True):
    messages: Sequence[Message]
    max_tokens: int
    tools: Sequence[Message] = ()
    answer: str | None = None


Chain = list[Question]  # sent one after the other, so that each can resume from the one before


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
    if any(turn.media for turn in turns):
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


@dataclass(frozen=True)
class RecordingScript:
    seed: int
    limit: int
    parts: list[tuple[Part, list[Chain]]]
    score_lengths: list[int]

    @property
    def digest(self) -> str:
        asked = [(part.name, part.concurrency, part.background, chains) for part, chains in self.parts]
        return sha256(msgspec.json.encode((asked, self.score_lengths, scored_text()))).hexdigest()


def make_script(limit: int | None, seed: int, prompts: Path | None) -> RecordingScript:
    require_range("--limit", limit, 1, MAX_LIMIT)
    require_range("--seed", seed, -(2**63), 2**63 - 1)
    questions = own_prompts(prompts, limit or MAX_LIMIT + 1) if prompts else _short_questions(seed, limit)
    if len(questions) > MAX_LIMIT:
        raise InputError(f"{prompts} holds more than {MAX_LIMIT:,} prompts. Take the first of them with --limit.")
    limit = limit or max(DEFAULT_LIMIT, len(questions))
    singles, conversations = [[question] for question in questions], _conversations(seed, limit)
    parts = [
        _part("prompts_alone", "prompts", singles, 1),
        _part("prompts_loaded", "prompts", singles, PROBES_AT_ONCE, BACKGROUND),
        _part("conversations_alone", "conversations", conversations, 1),
        _part("conversations_loaded", "conversations", conversations, PROBES_AT_ONCE, BACKGROUND),
        *(_part(f"long_{level}", "long_replies", _long_replies(seed, limit, level), level) for level in CONCURRENCIES),
    ]
    lengths = [length for size, least in GRAPH_SIZES if limit >= least for length in (size, size + 1)]
    return RecordingScript(seed, limit, parts, lengths)


def shrunk(full: int, limit: int, least: int) -> int:
    """A size of the default recording, in proportion to a smaller limit."""
    return max(least, ceil(full * min(1, limit / DEFAULT_LIMIT)))


def _part(
    name: str, material: Material, chains: list[Chain], concurrency: int, background: int = 0
) -> tuple[Part, list[Chain]]:
    probes = sum(map(len, chains))
    return Part(name=name, material=material, probes=probes, concurrency=concurrency, background=background), chains


def _short_questions(seed: int, limit: int | None) -> list[Question]:
    limit = limit or DEFAULT_LIMIT
    return [short_question(seed, number, shrunk(64, limit, least=24)) for number in range(limit)]


def _conversations(seed: int, limit: int) -> list[Chain]:
    """Each step's history is the reference solution's, so that both servers see it whatever they replied before."""
    suite, max_tokens = Suite(seed=seed), shrunk(128, limit, least=16)
    chains = []
    for task in map(suite.task, range(shrunk(16, limit, least=1))):
        messages, tools = task.reference_conversation(), task.family.toolbox.schemas
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        steps = [Question(messages=messages[:turn], tools=tools, max_tokens=max_tokens) for turn in turns]
        chains.append(steps[: shrunk(20, limit, least=2)])
    return chains


def _long_replies(seed: int, limit: int, concurrency: int) -> list[Chain]:
    count, max_tokens = shrunk(32, limit, least=max(2, concurrency)), shrunk(512, limit, least=32)
    return [[open_question(seed, number, max_tokens)] for number in range(count)]
