"""How many bytes each weight takes, from a config's `quantization_config`."""

import re
from dataclasses import dataclass
from typing import Any

from loadgen.core.errors import InputError

_SCALE_BITS = 16
_FP4_BITS = {"mxfp4": 4.25, "nvfp4": 4.5, "modelopt_fp4": 4.5}  # with an 8-bit scale for every 32 or 16 weights
_GROUPED = ("awq", "gptq", "auto-round", "auto_round", "moe_wna16")
_SKIP_LISTS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")


@dataclass(frozen=True)
class Quantization:
    bits: float  # a weight, its share of scales and zero points included
    eight_bit_math: bool = False  # the activations are quantised too
    skipped: re.Pattern[str] | None = None  # modules left at the model's dtype

    def covers(self, module: str) -> bool:
        return not (self.skipped and self.skipped.search(module))


def read_quantization(config: dict[str, Any], flag: str | None) -> Quantization | None:
    """`flag` is --quantization, which quantises a plain checkpoint as it loads and otherwise only picks a kernel."""
    if not config and flag not in (None, "fp8", "mxfp4"):
        raise InputError(
            f"--quantization {flag} is not modelled for a model whose config has no quantization_config. "
            "Give --model the quantised checkpoint's config.json."
        )
    if not config and not flag:
        return None
    try:
        return Quantization(*_precision(str(config.get("quant_method", flag)).lower(), config), _skipped(config))
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration, re.error) as error:
        raise InputError(f"The model's quantization_config cannot be read: {error!r}.") from error


def checkpoint_kv_dtype(config: dict[str, Any], latent: bool) -> str:
    """What `--kv-cache-dtype auto` comes to: vLLM follows a checkpoint that was quantised with its KV cache."""
    method, scheme = str(config.get("quant_method")), config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if not scheme or not (method.startswith("modelopt") or (method == "compressed-tensors" and not latent)):
        return "auto"
    if isinstance(scheme, dict):
        return "nvfp4" if scheme.get("num_bits") == 4 else "fp8"
    return str(scheme).lower() if str(scheme).lower() in ("fp8", "nvfp4") else "auto"


def _precision(method: str, config: dict[str, Any]) -> tuple[float, bool]:
    if method == "modelopt":
        method = str(config.get("quant_algo")).lower()
    if method in ("fp8", "fbgemm_fp8"):
        return 8, True
    if method in _FP4_BITS:
        return _FP4_BITS[method], False
    if method.startswith(_GROUPED):
        return _grouped_bits(int(config.get("bits", 4)), config.get("group_size", 128), zero_points=True), False
    if method == "compressed-tensors":
        schemes = [group for group in config["config_groups"].values() if group.get("weights")]
        scheme = min(schemes, key=lambda group: group["weights"]["num_bits"])
        weights, activations = scheme["weights"], scheme.get("input_activations") or {}
        bits = int(weights["num_bits"])
        if (bits, weights.get("type")) == (4, "float"):
            return bits + 8 / weights["group_size"], False
        zero_points = not weights.get("symmetric", True)
        return _grouped_bits(bits, weights.get("group_size"), zero_points), activations.get("num_bits") == 8
    raise InputError(
        f"The quantisation method {method} is not modelled. AWQ, GPTQ, FP8, MXFP4, NVFP4 and compressed-tensors are."
    )


def _grouped_bits(bits: int, group_size: int | None, zero_points: bool) -> float:
    return bits + (_SCALE_BITS + bits * zero_points) / group_size if group_size and group_size > 0 else bits


def _skipped(config: dict[str, Any]) -> re.Pattern[str] | None:
    """One pattern for every tool's way to name modules: a regular expression, a glob or a part of the name."""
    entries = [entry for key in _SKIP_LISTS for entry in config.get(key) or ()]
    entries += [f"re:{entry[2:]}" for entry in config.get("dynamic") or () if entry.startswith("-:")]
    patterns = []
    for entry in entries:
        if entry.startswith("re:"):
            patterns.append(f"^(?:{entry[3:]})")
        else:
            name = re.escape(entry.replace("language_model.", "").strip(".")).replace(r"\*", ".*")
            patterns.append(rf"(?:^|\.){name}(?:\.|$)")
    return re.compile("|".join(patterns)) if patterns else None
