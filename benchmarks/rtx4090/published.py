"""The study's servers and its published figures."""

from typing import NamedTuple

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import Server
from loadgen.sim.sizing.start_up import size_server

TASKS, AGENTS = 192, 4
SOLVE_RATE = 117 / TASKS  # the baseline's, assumed of every server
COMMON_FLAGS = "--max-model-len 16384 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16 --enable-prefix-caching"


class Setup(NamedTuple):
    name: str
    flags: str
    blocks: int
    kv_tokens: int

    def server(self, *, given_blocks: bool = True) -> Server:
        flags = Flags.parse(f"{COMMON_FLAGS} {self.flags}")
        if given_blocks:
            flags = flags.override(f"--num-gpu-blocks-override {self.blocks}")
        return size_server(load_model("qwen3.5-27b-int4"), load_card("rtx-4090"), flags, RELEASES["0.32"])


def _drafting(method: str, tokens: int) -> str:
    return f"-sc.method {method} -sc.num_speculative_tokens {tokens}"


BASELINE = Setup("no speculation", "", 104, 36_253)
MTP_1 = Setup("MTP 1", _drafting("mtp", 1), 59, 19_727)
MTP_3 = Setup("MTP 3, context 8,192", f"{_drafting('mtp', 3)} --max-model-len 8192", 51, 11_936)
NGRAM_3 = Setup("n-gram 3", _drafting("ngram", 3), 92, 27_405)
CUT_TO_MTP = Setup("cut to MTP 1's size", "", 56, 19_521)
CUT_TO_NGRAM = Setup("cut to n-gram's size", "", 78, 27_190)
KEEPS_BLOCK = Setup(
    "MTP 1 with disable_eagle_block_drop", f"{MTP_1.flags} -sc.disable_eagle_block_drop true", 59, 19_727
)

# Output tokens a second on short, unrelated prompts, by server and streams.
PLAIN = {
    (BASELINE, 1): 54.1,
    (BASELINE, 8): 392,
    (MTP_1, 1): 75.5,
    (MTP_1, 8): 532,
    (MTP_3, 1): 87.8,
    (MTP_3, 8): 372,
    (NGRAM_3, 1): 48.8,
    (NGRAM_3, 8): 323,
}
# Their pools hold only 3 and 7 of the 8 requests, which cannot make so many tokens. The fit leaves them out.
BEYOND_THE_POOL = ((MTP_3, 8), (NGRAM_3, 8))


class Figures(NamedTuple):
    """Of the agents on one server. None was not published."""

    solved_per_hour: float
    cached: float | None = None
    joules_per_solved: float | None = None
    buckets: tuple[float, float, float] | None = None  # full, one block short, none


FITTED = {
    BASELINE: Figures(752, 0.78, 1813, (1, 0, 0)),
    CUT_TO_MTP: Figures(467, buckets=(0.82, 0.01, 0.16)),
}
OTHERS = {
    MTP_1: Figures(330, 0.16, 4777, (0.14, 0.51, 0.33)),
    MTP_3: Figures(274, 0.02, 5775),
    NGRAM_3: Figures(648, 0.61, 2306, (0.89, 0, 0.10)),
    CUT_TO_NGRAM: Figures(760, buckets=(1, 0, 0)),
    KEEPS_BLOCK: Figures(397, buckets=(0.64, 0.01, 0.32)),
}
