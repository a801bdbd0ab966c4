"""Finding a checkpoint: its config.json, how it was quantised, and how much its weights take."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import decode_json, read_text
from loadgen.core.hub import download, download_if_there
from loadgen.sim.sizing.architecture import SYNONYMS, Architecture, Config
from loadgen.sim.sizing.families import FAMILIES, Family, family_of
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.stored_weights import INDEX, StoredWeights, read_stored_weights

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
_NOT_JSON = re.compile(r"(?<=[\[:,\s])(-?Infinity|NaN)(?=\s*[,\]}])")  # as Python writes them, and vLLM reads them
# In a config of an unknown family, such a key means that its layers are not Llama's.
_UNUSUAL_KEY = re.compile(
    r"mamba|ssm|state_size|conv|linear_|hybrid|swa|sparse_att|index_|compress_r|kv_shared|block_configs|per_layer|"
    r"cross_att|is_encoder_decoder|attn_type|layer_switch|moe_layers|latent|ngram|engram|mlp_layer_types"
)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    content: Config
    stored: StoredWeights | None = None
    on_hub: bool = False
    shapes: dict[bytes, Any] = field(default_factory=dict, init=False, compare=False, repr=False)  # `shape_model`'s

    def quantization_config(self, overrides: Config) -> Config:
        levels = (overrides, self.content, self.content.get("text_config"))
        found = (level.get(key) for level in levels if isinstance(level, dict) for key in _QUANTIZATION_KEYS)
        config: object = next(filter(None, found), {})
        if not isinstance(config, dict):
            raise InputError(f"In the config of {self.name}, quantization_config must be an object, in braces.")
        return config

    def at_revision(self, revision: str | None) -> "ModelConfig":
        """vLLM's --revision means nothing for a folder."""
        return _from_hub(self.name, revision) if self.on_hub and revision else self


def is_preset(name: str, folder: Path = Path()) -> bool:
    """A checkpoint's folder wins over the preset of its name, since that is what vLLM would load."""
    return name.lower() in MODELS and not (folder / name / "config.json").is_file()


def load_model(name: str | Path, given_as: str = "--model") -> ModelConfig:
    """A preset, a config.json, its folder or a Hugging Face id."""
    name = str(name)
    if is_preset(name):
        return ModelConfig(name.lower(), MODELS[name.lower()])
    if name.lower() in MODELS:  # a result names its model, and must not pass this one off as the preset
        name = str(Path(name).absolute())
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json":
        return _from_files(name, path / "config.json" if path.is_dir() else path, on_hub=False)
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"{given_as} {name} is no preset, file, folder or Hugging Face id. {suggest(name, MODELS)}")
    return _from_hub(name, None, given_as)


@cache
def _from_hub(repository: str, revision: str | None, given_as: str = "--model") -> ModelConfig:
    path = download(given_as, repository, "config.json", revision)
    for name in (_MODELOPT_FILE, INDEX):
        download_if_there(repository, name, revision)
    return _from_files(repository, path, on_hub=True)


def _from_files(name: str, path: Path, on_hub: bool) -> ModelConfig:
    """The files beside a config belong to it only if it has the name that vLLM looks for."""
    content = _read_json(path)
    if path.name != "config.json":
        return ModelConfig(name, content)
    if not content.get("quantization_config") and (modelopt := path.with_name(_MODELOPT_FILE)).is_file():
        content["quantization_config"] = _read_json(modelopt)
    return ModelConfig(name, content, read_stored_weights(path.parent), on_hub)


def read_architecture(model: ModelConfig, overrides: Config) -> Architecture:
    """`overrides` is --hf-overrides. A multimodal model keeps its language model's keys one level down."""
    name, config = model.name, model.content
    content: Config = {}
    for source in (config, overrides):
        inner = (source.get(key) for key in ("text_config", "llm_config", "transformer_layer_config"))
        for level in (source, *inner):
            content |= _renamed(level) if isinstance(level, dict) else {}
    if (family := family_of(str(content.get("model_type")))) is None:
        _refuse_unusual(name, content)
    content = {key: value for key, value in ((family or Family()).defaults | content).items() if value is not None}
    if isinstance(widths := content.get("intermediate_size"), list) and widths == widths[:1] * len(widths):
        content["intermediate_size"] = widths[0] if widths else 0
    if family is FAMILIES["nemotron_h"] and isinstance(kinds := content.get("layer_types"), list):
        content["num_hidden_layers"] = len(kinds)
    try:
        return msgspec.convert(content, Architecture, strict=False)
    except msgspec.ValidationError as error:
        fault, written = str(error).replace("`$.", "`"), repr(config)
        for theirs in (key for key in SYNONYMS if f"'{key}'" in written):
            fault = fault.replace(f"at `{SYNONYMS[theirs]}`", f"at `{theirs}`")
        raise InputError(f"The config of {name} cannot be used: {fault}.") from error


def _renamed(level: Config) -> Config:
    towers = {
        key: _renamed(level[key]) for key in ("vision_config", "audio_config") if isinstance(level.get(key), dict)
    }
    renamed = {SYNONYMS[key]: value for key, value in level.items() if key in SYNONYMS and value is not None}
    return {key: value for key, value in level.items() if key not in SYNONYMS} | renamed | towers


def _refuse_unusual(name: str, content: Config) -> None:
    """A family that is not known is sized as Llama is, unless its config says that this would be a guess."""
    unusual = [key for key, value in content.items() if value and _UNUSUAL_KEY.search(key)]
    if not content.get("num_experts"):
        unusual += [key for key, value in content.items() if value and re.search("moe|expert", key)]
    if content.get("moe_layer_freq", 1) != 1:
        unusual.append("moe_layer_freq")
    if content.get("sliding_window") and content.get("use_sliding_window", True) and not content.get("layer_types"):
        unusual.append("sliding_window")  # only the family's code says which layers it is for
    if unusual:
        raise InputError(
            f"{name} is of the type {content.get('model_type')}, which is not modelled: its config has {unusual[0]}, "
            "so its layers are not like Llama's. Measure it with `loadgen run`."
        )


def _read_json(path: Path) -> Config:
    return decode_json(_NOT_JSON.sub("null", read_text(path)), Config, str(path))
