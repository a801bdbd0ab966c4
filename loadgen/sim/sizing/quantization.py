"""The precision of each module's weights, from a checkpoint's `quantization_config` or hf_quant_config.json."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loadgen.core.errors import InputError
from loadgen.sim.sizing.architecture import Architecture, Config
from loadgen.sim.sizing.cards import Generation
from loadgen.sim.sizing.layers import Arithmetic, Precision

_KV_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
FP8 = Precision(8, "fp8")
MXFP4 = Precision(4.25, "weight-only")  # with an 8-bit scale for every 32 weights
_NVFP4 = Precision(4.5, "fp4")  # and for every 16
_BLOCK_FP8 = Precision(8, "fp8", block_scaled=True)
_MODELOPT = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": _BLOCK_FP8,
    "FP8_BLOCK_SCALES": _BLOCK_FP8,
    "MXFP8": Precision(8.25, "fp8", block_scaled=True),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": Precision(4.5, "weight-only"),
}
_GROUPED = ("awq", "gptq", "auto-round", "auto_round", "moe_wna16")
_SKIP_LISTS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"^((model|language_model|backbone)\.)+")
_HEAD = "lm_head"


class Modules:
    """Modules in any tool's way of naming them: by a regular expression, a glob, or some parts of the name."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._parts, patterns = set(), []
        for entry in entries:
            name = _ROOT.sub("", entry).strip(".")
            if entry.startswith("re:"):
                patterns.append(entry[3:])
            elif "*" in name:
                patterns.append(re.escape(name).replace(r"\*", ".*") + r"(\.|$)")
            else:
                self._parts.add(name)
        self._pattern = re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return not self._parts.isdisjoint(runs) or any(self._pattern.match(root + module) for root in _ROOTS)


@dataclass(frozen=True)
class Quantization:
    rules: tuple[tuple[Modules, Precision | None], ...] = ()  # the first that names a module holds; None skips it
    usual: Precision | None = None  # of the layers' other matrices

    def precision(self, module: str) -> Precision | None:
        """None where the module keeps the model's dtype."""
        usual = None if module == _HEAD else self.usual
        return next((precision for modules, precision in self.rules if module in modules), usual)


def read_quantization(config: Config, flag: str | None, expert_dtype: str | None = None) -> Quantization:
    """`flag` is --quantization, which quantises a plain checkpoint as it loads and otherwise only picks a kernel."""
    if not config and flag not in (None, "fp8", "mxfp4"):
        raise InputError(
            f"--quantization {flag} is not modelled for a checkpoint that is not quantised. Give --model the quantised "
            "one, whose config.json has a quantization_config or lies beside an hf_quant_config.json."
        )
    if not config and not flag:
        return Quantization()
    try:
        method, config = _unwrapped(config or {"quant_method": flag})
        if method == "fp8" and expert_dtype == "fp4":  # DeepSeek V4, whose other keys speak of its experts alone
            experts = _NVFP4 if config.get("moe_quant_algo") == "NVFP4" else MXFP4
            return Quantization(((Modules(["experts"]), experts),), _BLOCK_FP8)
        skipped = [entry for key in _SKIP_LISTS for entry in config.get(key) or ()]
        skipped += [f"re:{entry[2:]}" for entry in config.get("dynamic") or () if entry.startswith("-:")]
        schemes = list(_schemes(method, config))
        rules = [(Modules(names), precision) for names, precision in schemes if names is not None]
        usual = next((precision for names, precision in schemes if names is None), None)
        return Quantization(((Modules(skipped), None), *rules), usual)
    except KeyError as error:
        raise InputError(f"The model's quantization_config lacks the key {error}.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError, re.error) as error:
        raise InputError(f"The model's quantization_config cannot be read: {error}.") from error


def checkpoint_kv_dtype(config: Config, latent: bool) -> str:
    """What `--kv-cache-dtype auto` comes to: vLLM follows a checkpoint that was quantised with its KV cache."""
    method, config = _unwrapped(config)
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if scheme and method == "compressed-tensors" and not latent:
        return "fp8"
    if not method.startswith("modelopt"):
        return "auto"
    if isinstance(scheme, dict):
        static_fp8 = scheme.get("num_bits") == 8 and scheme.get("dynamic") is False
        scheme = "nvfp4" if scheme.get("num_bits") == 4 else "fp8" if static_fp8 else None
    return {"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}.get(str(scheme).lower(), "auto")


def settle_kv_dtype(dtype: str, keys: Architecture, generation: Generation, backend: str | None) -> str:
    """FlashMLA's sparse kernels read FP8 only in DeepSeek's own format, and some models and cards have no other."""
    if dtype not in _KV_DTYPES or (dtype == "fp8_ds_mla" and not keys.index_topk):
        raise InputError(f"--kv-cache-dtype {dtype} is not modelled. Use fp8 or bfloat16.")
    if not keys.index_topk:
        return dtype
    if dtype == "auto" and keys.model_type == "glm_moe_dsa" and generation == "blackwell":
        dtype = "fp8_e4m3"
    if keys.compress_ratios and not dtype.startswith(("auto", "fp8")):
        raise InputError(f"--kv-cache-dtype {dtype} is not modelled for compressed attention. Use fp8.")
    plain_fp8 = generation == "blackwell" and str(backend).upper() != "FLASHMLA_SPARSE"
    packed = keys.compress_ratios or generation == "blackwell-rtx" or (dtype.startswith("fp8") and not plain_fp8)
    return "fp8_ds_mla" if packed else dtype


def _unwrapped(config: Config) -> tuple[str, Config]:
    """The method and its keys. hf_quant_config.json has them one level down, and names no method."""
    inner = config.get("quantization")
    keys = config | inner if isinstance(inner, dict) else config
    return str(keys.get("quant_method") or ("modelopt" if "quant_algo" in keys else None)).lower(), keys


def _schemes(method: str, config: Config) -> Iterator[tuple[list[str] | None, Precision]]:
    """Each precision with the modules that it is for. None stands for all the others."""
    if method.startswith("modelopt") and config["quant_algo"] == "MIXED_PRECISION":
        layers = config["quantized_layers"]
        for algorithm in sorted({layer["quant_algo"] for layer in layers.values()}):
            yield [name for name in layers if layers[name]["quant_algo"] == algorithm], _modelopt(algorithm)
    elif method.startswith("modelopt"):
        yield None, _modelopt(config["quant_algo"])
    elif method == "compressed-tensors":
        for group in config["config_groups"].values():
            targets = group.get("targets") or ["Linear"]
            if group.get("weights"):
                yield None if "Linear" in targets else targets, _compressed(group)
    elif method in ("fp8", "fbgemm_fp8"):
        yield None, _BLOCK_FP8 if config.get("weight_block_size") else FP8
    elif method in ("mxfp8", "nvfp4"):
        yield None, _MODELOPT[method.upper()]
    elif method == "mxfp4":
        yield ["experts"], MXFP4
    elif method.startswith(_GROUPED):
        bits = _grouped_bits(int(config.get("bits", 4)), config.get("group_size", 128), zero_points=True)
        yield None, Precision(bits, "weight-only")
        yield [_HEAD] if config.get("lm_head") else [], Precision(bits, "weight-only")
    else:
        raise InputError(
            f"The quant_method {method} is not modelled. AWQ, GPTQ, FP8, MXFP4, ModelOpt and compressed-tensors are."
        )


def _modelopt(algorithm: str) -> Precision:
    if algorithm.upper() not in _MODELOPT:
        raise InputError(f"The quant_algo {algorithm} is not modelled. These are: {', '.join(_MODELOPT)}.")
    return _MODELOPT[algorithm.upper()]


def _compressed(group: Config) -> Precision:
    weights, activations = group["weights"], group.get("input_activations") or {}
    bits, floats = int(weights["num_bits"]), activations.get("type", weights.get("type")) == "float"
    formats: dict[object, Arithmetic] = {8: "fp8" if floats else "int8", 4: "fp4" if floats else "weight-only"}
    arithmetic = formats.get(activations.get("num_bits"), "weight-only")
    if weights.get("type") == "float":
        scale_bits = 8 / weights["group_size"] if bits == 4 or weights.get("group_size") else 0
        return Precision(bits + scale_bits, arithmetic, block_scaled=weights.get("strategy") == "block")
    return Precision(_grouped_bits(bits, weights.get("group_size"), not weights.get("symmetric", True)), arithmetic)


def _grouped_bits(bits: int, group_size: int | None, zero_points: bool) -> float:
    """Each group has a 16-bit scale."""
    if not 1 <= bits <= 16:
        raise ValueError(f"a weight cannot have {bits} bits")
    return bits + (16 + bits * zero_points) / group_size if group_size and group_size > 0 else bits
