"""Seeded random servers and workloads, for comparing the simulator's scheduler with vLLM's."""

import json
from random import Random
from typing import Any

from msgspec import Struct

from loadgen.core.shape import Segment, StepShape, TaskShape, first_tokens
from loadgen.core.vllm.flags import Flags
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.server import Server, draft_server

OUTPUT = "out"  # vLLM's stand-in model always writes the same token, so all replies are the same text
CARD = "rtx-4090"  # the oracle takes the defaults of a card under 70 GiB

_STATE, _ATTENTION = "linear_attention", "full_attention"
_COMMON = {"dtype": "bfloat16", "vocab_size": 32000, "max_position_embeddings": 131072, "intermediate_size": 4096}


def _hybrid(layers: list[str], value_heads: int, state_dim: int) -> dict[str, Any]:
    return _COMMON | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "num_hidden_layers": len(layers),
        "layer_types": layers,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": state_dim,
        "linear_value_head_dim": state_dim,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
    }


_DENSE = _COMMON | {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 8}
MODELS = {
    "hybrid": _hybrid([_STATE, _STATE, _STATE, _ATTENTION] * 16, 48, 128),  # the cache of Qwen3.5-27B
    "hybrid-small-blocks": _hybrid([_STATE, _STATE, _STATE, _ATTENTION] * 8, 16, 64),
    "hybrid-attention-first": _hybrid([_ATTENTION, _ATTENTION, _STATE] * 4, 16, 64),
    "dense": _DENSE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "dense-mtp": _DENSE | {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1},
}


class Case(Struct):
    model: str
    flags: list[str]
    agents: int
    tasks: list[TaskShape]

    def server(self) -> Server:
        return draft_server(ModelConfig(self.model, MODELS[self.model]), load_card(CARD), Flags.parse(self.flags))


def random_case(seed: int) -> Case:
    rng = Random(seed)
    model = rng.choices(list(MODELS), weights=(4, 4, 1, 2, 1))[0]
    agents = rng.choice((1, 2, 3, 4, 4, 6, 8, 12, 16))
    case = Case(model, _speculation(rng, model) + _layout(rng, model), agents, [])
    size = case.server().engine.block_size
    case.tasks = _tasks(rng, count=agents + rng.randint(2, 8), size=size)
    longest = max(step.prompt_tokens + step.output.tokens for task in case.tasks for step in task.steps)
    context = longest + rng.choice((0, 1, 2, 1000))
    case.flags += ["--max-model-len", str(context), *_scheduling(rng, model, size, context)]
    least = case.server().layout.blocks_for(context) + 1
    case.flags += ["--num-gpu-blocks-override", str(int(least * rng.choice((1, 1.1, 1.3, 1.6, 2, 3, 5, 30))))]
    return case


def _speculation(rng: Random, model: str) -> list[str]:
    method = rng.choice(
        {"dense": (None, None, "ngram"), "dense-mtp": ("mtp",)}.get(model, (None, "mtp", "mtp", "ngram"))
    )
    if method is None:
        return rng.choice(([], [], ["--no-async-scheduling"]))
    depth = rng.choice((1, 1, 2, 3, 5))
    config: dict[str, object] = {
        "method": method,
        "num_speculative_tokens": depth,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": sorted((round(rng.random(), 2) for _ in range(depth)), reverse=True),
    }
    if method == "mtp" and rng.random() < 0.3:
        config["disable_eagle_block_drop"] = True
    return ["--speculative-config", json.dumps(config), *rng.choice(([], [], ["--no-async-scheduling"]))]


def _layout(rng: Random, model: str) -> list[str]:
    if model.startswith("dense"):
        return rng.choice(([], [], ["--block-size", "64"]))
    return rng.choice(([], ["--mamba-ssm-cache-dtype", "bfloat16"], ["--mamba-ssm-cache-dtype", "bfloat16"]))


def _scheduling(rng: Random, model: str, size: int, context: int) -> list[str]:
    hybrid, caching = model.startswith("hybrid"), rng.random() < 0.92
    budget = rng.choice((256, 512, 1000, 2048, 2048, 8192))
    flags = [] if caching else ["--no-enable-prefix-caching"]
    if not (hybrid and caching) and rng.random() < 0.2:
        flags, budget = [*flags, "--no-enable-chunked-prefill"], max(budget, context)
    flags += ["--max-num-batched-tokens", str(budget), "--max-num-seqs", str(rng.choice((2, 4, 16, 16, 64, 256)))]
    threshold = ["--long-prefill-token-threshold", str(min(context, rng.choice((100, 500, 1024))))]
    chances = [
        (0.08, threshold),
        (0.05, [*threshold, "--long-prefill-token-threshold-adaptive"]),
        (0.08, ["--watermark", str(rng.choice((0.02, 0.1)))]),
        (0.08, ["--no-scheduler-reserve-full-isl"]),
        (0.04, ["--max-num-active-seqs", "2"]),
    ]
    if "--no-enable-chunked-prefill" not in flags:
        chances.append((0.04, ["--max-num-scheduled-tokens", str(budget * 3 // 4)]))
    if hybrid and caching:
        unit = ["--prefix-match-unit", str(rng.choice((8, 16, size // 2)))]
        chances += [(0.25, unit), (0.12, [*unit, "--enable-mamba-shared-prefix-checkpoint"])]
        chances.append((0.3, ["--prefix-cache-retention-interval", str(rng.choice((None, size, 2 * size, 3 * size)))]))
    flags += [word for chance, words in chances if rng.random() < chance for word in words]
    if "--max-num-scheduled-tokens" in flags:  # not modelled together: vLLM takes the fair share of the other budget
        flags = [word for word in flags if word != "--long-prefill-token-threshold-adaptive"]
    return flags


def _tasks(rng: Random, count: int, size: int) -> list[TaskShape]:
    """Conversations that mostly grow, and sometimes drop a reply, are cut, or are sent again by another task."""
    scale = max(size, 100) * rng.choice((1, 2))

    def length(most: int, so_far: int = 0) -> int:
        tokens = rng.randint(1, most)
        if rng.random() < 0.2:  # on or beside a boundary, where the rules have their edges
            tokens += -(so_far + tokens) % rng.choice((size, 16)) + rng.choice((-1, 0, 0, 1))
        return max(1, tokens)

    prefixes = [Segment(f"family:{family}", length(3 * scale)) for family in range(rng.randint(1, 3))]
    scripted, longest_reply = rng.random() < 0.3, rng.choice((8, 100, 100, 500))
    tasks: list[TaskShape] = []
    for number in range(count):
        if tasks and rng.random() < 0.1:
            tasks.append(TaskShape(number, 0, rng.choice(tasks).steps))
            continue
        context, steps = (rng.choice(prefixes),), []
        for index in range(rng.randint(1, 6)):
            known = sum(segment.tokens for segment in context)
            if rng.random() < 0.1:
                context = first_tokens(context, known := rng.randint(0, known))
            prompt = (*context, Segment(f"{number}.{index}", length(scale, known)))
            steps.append(StepShape(prompt, Segment(OUTPUT, rng.randint(1, longest_reply))))
            context = prompt if scripted else (*prompt, steps[-1].output)
        tasks.append(TaskShape(number, 0, tuple(steps)))
    return tasks
