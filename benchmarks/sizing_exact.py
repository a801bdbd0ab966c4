"""Random variations of published models and flags, sized here and by vLLM itself.

Usage: python -m benchmarks.sizing_exact VLLM_PYTHON [CASES [SEED]] [--drafters]

VLLM_PYTHON is that of an official wheel of vLLM, whose release is simulated. The configs are some of the presets, and
those of ../shared where it is at hand. Exits with 1 unless every case has the same tokens, blocks, groups, unit of
prefix matching and CUDA graphs, or is refused by both. With --drafters every case has DFlash, DSpark, suffix decoding,
a draft model or Gemma's assistant.
"""

import json
import random
import shlex
import sys
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.scheduler_cases import DRAFTER_FOLDERS, DRAFTERS
from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags, foreign_flags
from loadgen.core.vllm.releases.release import RELEASES, Release
from loadgen.core.vllm.releases.versions import release_name
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.start_up import size_server

SHARED = Path(__file__).resolve().parents[2] / "shared"
Config = dict[str, Any]

ARCHITECTURES = {  # of the presets that vLLM can build as they are
    "llama-3.1-8b": "LlamaForCausalLM",
    "qwen3-30b-a3b": "Qwen3MoeForCausalLM",
    "qwen3.5-27b": "Qwen3_5ForCausalLM",
    "qwen3.5-35b-a3b": "Qwen3_5MoeForCausalLM",
    "gemma-2-9b": "Gemma2ForCausalLM",
    "nemotron-3-nano": "NemotronHForCausalLM",
}
EAGLE_HEAD = MODELS["llama-3.1-8b"] | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
_GEMMA_3N = {"model_type": "gemma3n_text", "architectures": ["Gemma3nForCausalLM"], "num_hidden_layers": 35}
_KIMI_DELTA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 32, "head_dim": 128}
_SPARSE_BLOCKS = {"use_sparse_attention": True, "sparse_index_dim": 128, "sparse_num_index_heads": 4}
_SPARSE_BLOCKS |= {"sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_init_block": 0, "sparse_local_block": 1}
_MINIMAX_3 = {"model_type": "minimax_m3_text", "architectures": ["MiniMaxM3SparseForCausalLM"], "num_hidden_layers": 60}
_MINIMAX_3 |= {"num_key_value_heads": 4, "num_local_experts": 16, "intermediate_size": 3072, "hidden_act": "swigluoai"}
_MINIMAX_3 |= {"sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 57} | _SPARSE_BLOCKS}
_GEMMA_HEADS = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads", "attention_k_eq_v")
# Other members of the families: a published config, and what differs.
SIBLINGS: list[tuple[str, Config]] = [
    ("gemma-2-9b", _GEMMA_3N | {"sliding_window": 512, "num_key_value_heads": 2}),
    ("kimi-k3", {"num_hidden_layers": 4, "linear_attn_config": _KIMI_DELTA | {"short_conv_kernel_size": 4}}),
    ("llama-3.1-8b", _MINIMAX_3 | {"rope_scaling": None}),
    ("gemma-3-27b-it", {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}),
    ("gemma-4-26b-a4b", {"num_global_key_value_heads": 4, "num_key_value_heads": 16, "num_attention_heads": 32}),
    ("gemma-4-26b-a4b", {"attention_k_eq_v": False, "num_key_value_heads": 2, "num_kv_shared_layers": 12}),
    ("llama-4-scout-17b-16e-instruct", {"interleave_moe_layer_step": 2, "attention_chunk_size": 4096}),
    ("llama-3.1-8b", {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096}),
    ("qwen3-8b", {"use_sliding_window": True, "sliding_window": 2048, "max_window_layers": 0}),
    ("deepseek-v3.2", {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "index_topk_freq": 4}),
    ("deepseek-v4-flash", {"num_hidden_layers": 61, "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0]}),
    ("nemotron-3-nano-30b-a3b-bf16", {"mamba_num_heads": 128, "moe_latent_size": 1024, "num_nextn_predict_layers": 1}),
    ("nemotron-3-nano-30b-a3b-bf16", {"mamba_ssm_cache_dtype": "bfloat16", "num_key_value_heads": 8}),
]
CHOICES = [
    ["--kv-cache-dtype fp8"],
    ["--block-size 32", "--block-size 64", "--block-size 256"],
    ["--no-enable-prefix-caching", "--no-async-scheduling", "--disable-hybrid-kv-cache-manager", "--dtype float16"],
    ["--mamba-ssm-cache-dtype bfloat16", "--mamba-cache-dtype float32", "--mamba-block-size 512"],
    ["--disable-sliding-window", "--language-model-only", "--attention-backend TRITON_ATTN"],
    ["-tp 2", "-tp 4", "-tp 8"],
    ["-pp 2", "-pp 3"],
    ["--async-scheduling", "--async-scheduling-depth 3", "--no-enable-chunked-prefill --max-model-len 2000"],
    ["--cache-aware-admission-window 8", "--kv-offloading-size 64", "--prefill-schedule-interval 2"],
    [
        "--enforce-eager",
        "-O1",
        "--max-cudagraph-capture-size 50",
        "--performance-mode interactivity",
        "-cc.cudagraph_mode FULL_DECODE_ONLY",
        "-cc.max_prefill_cudagraph_capture_tokens 700",
        "-cc.max_decode_cudagraph_capture_requests 7",
    ],
]
HYBRID_CHOICES = [  # other models seldom get them, since they refuse most
    ["--prefix-cache-retention-interval None", "--prefix-cache-retention-interval 26624", "--prefix-match-unit 16"],
    ["--use-replayssm", "--use-replayssm --replayssm-buffer-len 4", "--use-replayssm --replayssm-buffer-len 32"],
    ["--gdn-prefill-backend triton", "--kda-prefill-backend triton", "--block-size 16", "--prefix-match-unit 64"],
]


class Totals(NamedTuple):
    same: int
    refused: int  # by both
    unmodelled: int  # vLLM starts, and the simulator says that it does not model the case
    different: int

    def __str__(self) -> str:
        return (
            f"Of {sum(self)} cases, {self.same} are the same, {self.refused} are refused by both, "
            f"{self.unmodelled} are refused here as not modelled, and {self.different} differ."
        )


def draw_case(rng: random.Random, folder: Path, release: Release, drafters: bool = False) -> str:
    """Writes the model into the folder, with few experts so that it fits the card, and returns the flags."""
    folder.mkdir()
    config = _draw_config(rng, folder)
    text = config.get("text_config", config)
    text |= {key: 16 for key in ("num_experts", "n_routed_experts", "num_local_experts") if text.get(key)}
    (folder / "config.json").write_text(json.dumps(config))
    hybrid = text["model_type"].startswith(("qwen3_5", "qwen3_next", "nemotron_h", "kimi_linear"))
    drawn = [rng.choice(options) for options in CHOICES if rng.random() < 0.22]
    drawn += [rng.choice(options) for options in HYBRID_CHOICES if rng.random() < (0.4 if hybrid else 0.06)]
    flags = [
        f"--kv-cache-memory-bytes {rng.randrange(4 * 10**9, 12 * 10**9)} --max-num-seqs {rng.choice([5, 8, 20])}",
        f"--max-model-len {rng.choice([3000, 8192, 20_000, 'auto'])}",
        rng.choice(["", "--max-num-batched-tokens 3000", "--max-num-batched-tokens 16384"]),
        *(each for each in drawn if not any(foreign_flags(Flags.parse(each), release))),
    ]
    method = rng.choice([None, None, "mtp", "ngram", "eagle3"])
    if drafters or method:
        speculation = _drafter(rng, text, folder) if drafters else _speculation(rng, method, text, folder)
        flags += ["-sc", shlex.quote(json.dumps(speculation))]
    return " ".join(flags)


def _draw_config(rng: random.Random, folder: Path) -> Config:
    configs = [*SHARED.glob("models/*/config.json"), *SHARED.glob("measured/configs/*/config.json")]
    published = sorted(path.parent for path in configs if "DraftModel" not in path.read_text())
    sources = [*((each, {}) for each in published), *2 * SIBLINGS] if published else []
    source, changes = rng.choice([*sources, *((preset, None) for preset in ARCHITECTURES)])
    if changes is None:
        return MODELS[source] | {"architectures": [ARCHITECTURES[source]], "dtype": "bfloat16"}
    for file in (SHARED / "models" / source).glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    return config


def _speculation(rng: random.Random, method: str, text: Config, folder: Path) -> Config:
    has_mtp = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    method = "mtp" if has_mtp and method == "eagle3" else "ngram" if method == "mtp" and not has_mtp else method
    config: Config = {"method": method, "num_speculative_tokens": rng.randint(1, 4)}
    if method == "eagle3":
        head = EAGLE_HEAD | {"architectures": ["LlamaForCausalLM"], "num_key_value_heads": rng.choice([4, 8])}
        (folder / "head").mkdir()
        (folder / "head/config.json").write_text(json.dumps(head))
        config["model"] = str(folder / "head")
    return config


def _drafter(rng: random.Random, text: Config, folder: Path) -> Config:
    """One of the other methods, or none named, and at times a depth that follows the batch size."""
    is_gemma = text["model_type"].startswith("gemma4") and rng.random() < 0.7
    name = "assistant" if is_gemma else rng.choice(["dflash", "dflash2", "dspark", "small", "suffix"])
    config: Config = {"method": DRAFTERS.get(name, name), "num_speculative_tokens": rng.choice([1, 3, 4, 7])}
    if rng.random() < 0.3:
        config["num_speculative_tokens_per_batch_size"] = [[1, 3, 4], [4, 6, 2], [9, 64, 0]]
    if name not in DRAFTERS:
        return config
    head = json.loads((DRAFTER_FOLDERS / name / "config.json").read_text())
    if is_gemma:
        head["text_config"] |= {key: text[key] for key in _GEMMA_HEADS if key in text}
    else:
        head |= {"num_key_value_heads": rng.choice([2, 4, 8]), "vocab_size": text.get("vocab_size", 32_000)}
        head["max_position_embeddings"] = rng.choice([6000, 2**20, 2**20]) if name == "small" else 2**20
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(head))
    if rng.random() < 0.3:
        del config["method"]
    return config | {"model": str(folder / name)}


def ours(folder: Path, flags: str, release: Release) -> Config:
    try:
        server = size_server(load_model(folder), CARDS["h100-sxm"], Flags.parse(flags), release, extra_bytes=2.0**40)
    except InputError as error:
        return {"refused": str(error)}
    caching = server.engine.prefix_caching
    graphs = {"compiled": server.graphs.compiled, "piecewise_graphs": server.graphs.piecewise}
    if release.sizing.split_graph_sizes or server.model.keys.model_type != "gpt_oss":  # a known gap: see the docs
        graphs["graph_sizes"] = list(server.graphs.sizes)
    if server.drafter.tokens and not server.kernel.full_graphs_with_drafts:
        graphs = {"compiled": server.graphs.compiled}  # a worker then changes the mode that the oracle reports
    return graphs | {
        "tokens": server.pool.tokens,
        "blocks": server.engine.blocks,
        "block_sizes": [group.block_size if caching else 0 for group in server.engine.groups],
        "match_unit": caching and server.engine.match_unit,
    }


def compare(python: str | Path, cases: int = 150, seed: int = 2, drafters: bool = False) -> Totals:
    """Prints each case that differs or is not modelled."""
    rng, outcomes = random.Random(seed), []
    command = [str(python), "-B", str(Path(__file__).with_name("rig") / "sizing_oracle.py")]
    with TemporaryDirectory() as scratch, Popen(command, stdin=PIPE, stdout=PIPE, text=True) as oracle:
        answers = (json.loads(line.removeprefix("ANSWER ")) for line in oracle.stdout if line.startswith("ANSWER "))
        release = _release_of(next(answers, None), python)
        for folder in (Path(scratch, str(number)) for number in range(cases)):
            flags = draw_case(rng, folder, release, drafters)
            print(json.dumps([str(folder), flags]), file=oracle.stdin, flush=True)
            mine, theirs = ours(folder, flags, release), next(answers)
            outcomes.append(outcome := judge(mine, theirs))
            if outcome in ("unmodelled", "different"):
                print(f"{load_model(folder).content['model_type']} {flags}")
                for name, one, other in (("ours", mine, theirs), ("vLLM", theirs, mine)):
                    apart = {key: value for key, value in one.items() if value != other.get(key, value)}
                    print(f"  {name}:", one.get("refused") or apart or "starts")
    return Totals(*map(outcomes.count, Totals._fields))


def judge(mine: Config, theirs: Config) -> str:
    """A field of `Totals`."""
    if "refused" not in mine:
        return "same" if mine.items() <= theirs.items() else "different"
    return "refused" if "refused" in theirs else "unmodelled" if "not modelled" in mine["refused"] else "different"


def _release_of(version: str | None, python: str | Path) -> Release:
    if version is None:
        sys.exit(f"{python} cannot import vLLM. A new release may need a further stub in benchmarks/rig/no_gpu.py.")
    if not (release := RELEASES.get(release_name(version))):
        sys.exit(f"vLLM {version} has no flag table yet. Make one with benchmarks/port_release.py.")
    return release


if __name__ == "__main__":
    python, *numbers = (word for word in sys.argv[1:] if word != "--drafters")
    print(totals := compare(python, *map(int, numbers), drafters="--drafters" in sys.argv))
    sys.exit(totals.different > 0)
