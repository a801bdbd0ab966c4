"""Our errors beside those of NVIDIA's aiconfigurator, on the good public rows that both can simulate.

Usage: python benchmarks/timing/side_by_side.py      In an environment with aiconfigurator 0.12.0, after fit_defaults.

Ours are from left_out.csv, so each is by a fit that left out the row's model on its card.
"""

import csv
import logging
from pathlib import Path

import numpy as np
from aiconfigurator.cli.api import cli_estimate

LEFT_OUT = Path(__file__).with_name("left_out.csv")
RUNS = Path(__file__).parents[3] / "shared/measured/runs.csv"
SYSTEMS = {"h100-sxm": "h100_sxm", "h200-sxm": "h200_sxm", "b200": "b200_sxm"}
MODELS = {  # the config that it ships for each, and what that does not say
    "gpt-oss-120b": ("openai/gpt-oss-120b", {}),
    "kimi-k2.5": ("moonshotai/Kimi-K2.5", {}),
    "kimi-k2.5-nvfp4": ("nvidia/Kimi-K2.5-NVFP4", {}),
    "llama-3.3-70b-fp8": ("meta-llama/Meta-Llama-3.1-70B", {"gemm_quant_mode": "fp8"}),
    "llama-3.3-70b-nvfp4": ("meta-llama/Meta-Llama-3.1-70B", {"gemm_quant_mode": "nvfp4"}),
    "minimax-m2.5": ("MiniMaxAI/MiniMax-M2.5", {}),
}


def their_errors(row: dict[str, str]) -> tuple[float, float]:
    """In the rate, and in the time per token. Both rates follow from the latencies, as in a closed loop."""
    (model, options), gpus, flags = MODELS[row["config"]], int(row["gpus"]), row["serve_flags"]
    if "llama" not in row["config"]:
        whole = "--enable-expert-parallel" in flags
        options = options | {"moe_tp_size": 1 if whole else gpus, "moe_ep_size": gpus if whole else 1}
    if row["config"] == "gpt-oss-120b" and row["card"] == "b200":
        options = options | {"moe_quant_mode": "w4a8_mxfp4_mxfp8"}
    estimate = cli_estimate(
        model,
        SYSTEMS[row["card"]],
        backend_name="vllm",
        isl=int(row["prompt_tokens"]),
        osl=int(row["output_tokens"]),
        batch_size=int(row["concurrency"]),
        tp_size=gpus,
        kvcache_quant_mode="fp8" if "--kv-cache-dtype fp8" in flags else "bfloat16",
        **options,
    )
    later, ttft_s, token_s = int(row["output_tokens"]) - 1, float(row["ttft_s"]), float(row["tpot_s"])
    their_s = (estimate.ttft + later * estimate.tpot) / 1000
    return (ttft_s + later * token_s) / their_s - 1, estimate.tpot / 1000 / token_s - 1


def main() -> None:
    logging.disable(logging.WARNING)
    ours = {row["run"]: row for row in csv.DictReader(LEFT_OUT.read_text().splitlines())}
    errors = []
    for row in csv.DictReader(RUNS.read_text().splitlines()):
        if row["quality"] == "good" and row["card"] in SYSTEMS and row["config"] in MODELS and row["id"] in ours:
            try:
                theirs = their_errors(row)
            except Exception as error:  # it has no common class for its refusals
                print(f"It refuses {row['id']}: {str(error)[:120]}")
                continue
            errors.append((*theirs, *(float(ours[row["id"]][key]) for key in ("rate_error", "tpot_error"))))
    names = ("aiconfigurator, rate", "aiconfigurator, time per token", "loadgen, rate", "loadgen, time per token")
    print(f"{len(errors)} rows")
    for name, column in zip(names, np.array(errors).T, strict=True):
        median, p90 = np.quantile(abs(column), [0.5, 0.9])
        print(f"{name:32} median {median:.1%}, p90 {p90:.1%}, signed {np.median(column):+.1%}")


if __name__ == "__main__":
    main()
