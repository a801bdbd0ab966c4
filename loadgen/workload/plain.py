"""The usual benchmark: short, unrelated prompts with a fixed output length."""

from collections.abc import Sequence
from functools import partial
from random import Random

from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.workload.conversation import Conversation, Request, Script, TextSample
from loadgen.workload.load import DEFAULT_AGENTS, Load

FAMILY = "plain"
REQUESTS_PER_AGENT = 8
REQUESTS_AT_A_RATE = 200

# Each is one token in the common tokenizers.
_WORDS = """air bank bird boat book box bread bridge car cat chair child city clock cloud coast day desk dog door dream
earth farm field fire fish floor food forest friend game garden glass gold hand hill horse house island key king lake
letter light line map market milk money moon morning music night paper park party picture plant rain ring river road
rock room salt school sea ship shop sky snow song star station stone storm street summer sun table team tower town
train tree village voice wall water wind window winter wood world"""
WORDS = _WORDS.split()
_REQUEST = ["Write", "a", "long", "story", "that", "uses", "these", "words"]


def filler(rng: Random, tokens: int) -> str:
    """Random words, so that no two prompts share a prefix, then a request that draws natural text from the model."""
    request = _REQUEST if tokens > 2 * len(_REQUEST) else []
    return " ".join(rng.choices(WORDS, k=tokens - len(request)) + request)


class PlainWorkload:
    kind = "plain"
    may_block = False
    warnings = ()

    def __init__(self, load: Load) -> None:
        self._load = load
        requests = REQUESTS_AT_A_RATE if load.rate else REQUESTS_PER_AGENT * (load.agents or DEFAULT_AGENTS)
        self.count = load.task_count(default=requests)

    def arrival_s(self, number: int) -> float | None:
        return self._load.arrival_s(number)

    def text_sample(self) -> TextSample:
        return TextSample()

    def open(self, number: int) -> Conversation:
        text = filler(Random(f"{self._load.seed}/plain/{number}"), self._load.prompt_tokens)
        request = Request(messages=[{"role": "user", "content": text}], forced_tokens=self._load.output_tokens)
        return Script([request], partial(self._sized, number), FAMILY)

    def shape(self, number: int) -> TaskShape:
        return self._sized(number, [StepSize(self._load.prompt_tokens, self._load.output_tokens)])

    def _sized(self, number: int, sizes: Sequence[StepSize]) -> TaskShape:
        return growing_task(number, FAMILY, 0, sizes, arrival_s=self.arrival_s(number))
