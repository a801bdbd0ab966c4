"""Everything that a recording asks, fixed by its seed and limit and never by the server."""

from dataclasses import dataclass
from hashlib import sha256
from math import ceil
from pathlib import Path

import msgspec

from loadgen.core.errors import InputError, require_range
from loadgen.lossless.record.prompts import Question, open_question, own_prompts, scored_text, short_question
from loadgen.lossless.recording import Material, Part
from loadgen.workload.suite.families import Suite

DEFAULT_LIMIT = 400
MAX_LIMIT = 10_000
BACKGROUND = 16
PROBES_AT_ONCE = 8  # beside the background
CONCURRENCIES = (1, 2, 4, 8, 16)

# A CUDA graph serves prompts up to its size, so each size is scored with the length after it.
# The second number is the least limit at which a size is worth its time.
GRAPH_SIZES = ((64, 100), (128, 20), (256, 1), (448, 100), (512, 1), (1024, 100), (2048, 200))

Chain = list[Question]  # sent one after the other, so that each can resume from the one before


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
