"""Finding a checkpoint: its config.json, how it was quantised, and how much its weights take."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import decode_json, read_text
from loadgen.core.hub import download, download_if_there
from loadgen.sim.sizing.architecture import Config
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.stored_weights import INDEX, StoredWeights, read_stored_weights

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
_NOT_JSON = re.compile(r"(?<=[\[:,\s])(-?Infinity|NaN)(?=\s*[,\]}])")  # as Python writes them, and vLLM reads them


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


def load_model(name: str | Path) -> ModelConfig:
    """A preset, a config.json, its folder or a Hugging Face id."""
    name = str(name)
    if name.lower() in MODELS:
        return ModelConfig(name.lower(), MODELS[name.lower()])
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json":
        return _from_files(name, path / "config.json" if path.is_dir() else path, on_hub=False)
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"--model {name} is no preset, file, folder or Hugging Face id. {suggest(name, MODELS)}")
    return _from_hub(name, None)


@cache
def _from_hub(repository: str, revision: str | None) -> ModelConfig:
    path = download("--model", repository, "config.json", revision)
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


def _read_json(path: Path) -> Config:
    return decode_json(_NOT_JSON.sub("null", read_text(path)), Config, str(path))
