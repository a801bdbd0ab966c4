"""The attention backend that the simulator picks, against vLLM's own choice, on each generation of cards.

Usage: python -m benchmarks.attention_exact VLLM_PYTHON      The configs are those of ../shared/models.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import Release, nearest_release
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import draft_server

MODELS = Path(__file__).resolve().parents[2] / "shared/models"
CAPABILITIES = {"a100-sxm": (8, 0), "rtx-4090": (8, 9), "h100-sxm": (9, 0), "b200": (10, 0), "rtx-5090": (12, 0)}
FP8, TEXT, NAMED = "--kv-cache-dtype fp8", "--language-model-only", "--attention-backend"
USUAL = ["", FP8, f"{NAMED} FLASHINFER", f"{NAMED} FLASH_ATTN", f"{NAMED} TRITON_ATTN {FP8}"]
WITH_IMAGES = [*USUAL, TEXT, f"{TEXT} {FP8}", f"{NAMED} FLASHINFER {TEXT}"]
VERSIONS = [f"-ac.flash_attn_version {version}" for version in (2, 3, 4)]
TOO_NARROW = ["FLASH_ATTN 2", "FLASH_ATTN 4"]  # the wider heads fall back to the first
WIDE = "-wide"  # with heads of 256, as the smaller sizes have
# Each with as few layers as hold every kind that it has.
CASES = {
    ("llama-3.1-8b", 2): [
        *USUAL,
        "--kv-cache-dtype fp8_e5m2",
        f"{NAMED} FLASH_ATTN {FP8}",
        *VERSIONS,
        f"{VERSIONS[0]} {FP8}",
    ],
    ("qwen3.5-27b", 4): USUAL,
    ("gpt-oss-20b", 2): USUAL,
    ("gemma-2-9b", 2): USUAL,
    ("gemma-3-27b-it", 6): WITH_IMAGES,
    (f"gemma-3-27b-it{WIDE}", 6): WITH_IMAGES,
    ("gemma-4-26b-a4b", 6): WITH_IMAGES,
    ("deepseek-v2-lite", 2): USUAL[:2],
}


def write_cases(scratch: Path) -> Iterator[tuple[str, str]]:
    for (name, layers), lines in CASES.items():
        published, is_wide, _ = name.partition(WIDE)
        config = json.loads((MODELS / published / "config.json").read_text())
        text = config.get("text_config", config)
        text["num_hidden_layers"] = layers
        text |= {"head_dim": 256} if is_wide else {}
        del text.get("layer_types", [])[layers:]
        (scratch / name).mkdir()
        (scratch / name / "config.json").write_text(json.dumps(config))
        yield from ((str(scratch / name), f"{line} --max-model-len 4096") for line in lines)


def is_same(folder: str, flags: str, card: str, release: Release, theirs: dict) -> bool:
    """vLLM fails at its first call with a FlashAttention that the card lacks, or that is too narrow for some heads."""
    kernel = draft_server(load_model(folder), CARDS[card], Flags.parse(flags), release).kernel
    if "refused" in theirs or "FLASH_ATTN None" in theirs["kernels"] or theirs["kernels"] == TOO_NARROW:
        return kernel.fault is not None
    name = f"{kernel.backend} {kernel.flash_version}" if kernel.flash_version else kernel.backend
    same_graphs = kernel.full_graphs_with_drafts == theirs["full_graphs_with_drafts"]
    return not kernel.fault and name in theirs["kernels"] and same_graphs


def main(python: str) -> int:
    ask = [python, "-c", "import importlib.metadata as m; print(m.version('vllm'))"]
    release, same, count = nearest_release(subprocess.check_output(ask, text=True).strip()), 0, 0
    with TemporaryDirectory() as scratch:
        cases = list(write_cases(Path(scratch)))
        for card, capability in CAPABILITIES.items():
            command = [python, "-B", Path(__file__).with_name("rig") / "attention_oracle.py", *map(str, capability)]
            done = subprocess.run(command, input="\n".join(map(json.dumps, cases)), capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr[-2000:])
            lines = done.stdout.splitlines()
            answers = [json.loads(line.removeprefix("ANSWER ")) for line in lines if line.startswith("ANSWER ")]
            for (folder, flags), theirs in zip(cases, answers, strict=True):
                count += 1
                if is_same(folder, flags, card, release, theirs):
                    same += 1
                else:
                    print(f"{Path(folder).name} on {card} with {flags} differs. vLLM: {theirs}", flush=True)
    print(f"Of {count} choices of an attention backend, {same} are the same as those of {release}.")
    return int(same < count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
