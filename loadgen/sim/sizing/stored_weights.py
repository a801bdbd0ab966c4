"""What a checkpoint's tensors really take, from the headers of its safetensors files or from their index."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from loadgen.core.files import decode_json, read_text

INDEX = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_PARTS = {  # those that are not the language model's layers
    "towers": r"vis(ual|ion)|audio|projector|multi_modal",
    "mtp": r"(^|\.)mtp",
    "head": r"(^|\.)(lm_)?head\.",
    "embedding": r"embed(_tokens|dings?)?(_per_layer)?\.",
}


class _Index(msgspec.Struct):
    class Metadata(msgspec.Struct):
        total_size: float = 0

    weight_map: dict[str, str] = {}
    metadata: Metadata = msgspec.field(default_factory=Metadata)


@dataclass(frozen=True)
class StoredWeights:
    total_bytes: float
    modules: Mapping[str, int]  # the bytes of each; all 0 where there is only the index
    exact: bool

    def layer_bytes(self, layers: int, estimates: Mapping[str, float]) -> float:
        """Those of the language model's layers. `estimates` stand in for the other parts where an index hides them."""
        others: Counter[str] = Counter() if self.modules else Counter(dict.fromkeys(estimates, 0))
        for module, size in self.modules.items():
            number = re.search(r"layers\.(\d+)\.", module)
            part = next((part for part, pattern in _PARTS.items() if re.search(pattern, module)), None)
            if number and int(number[1]) >= layers and part != "towers":  # DeepSeek numbers its MTP layer on
                part = f"mtp {part}" if part in ("head", "embedding") else "mtp"
            if part:
                others[part] += size
        return self.total_bytes - sum(size or estimates[part.split()[-1]] for part, size in others.items())


def read_stored_weights(folder: Path) -> StoredWeights | None:
    path = folder / INDEX
    index = decode_json(read_text(path), _Index, str(path)) if path.is_file() else _Index()
    files = {folder / Path(name).name for name in index.weight_map.values()} or {*folder.glob("model*.safetensors")}
    headers = [_tensor_sizes(file) for file in sorted(files)]
    sizes: Counter[str] = Counter()
    if headers and all(headers):
        for tensor, size in (entry for header in headers for entry in header.items()):
            sizes[_module(tensor)] += size
        return StoredWeights(sizes.total(), sizes, exact=True)
    modules = dict.fromkeys(map(_module, index.weight_map), 0)
    return StoredWeights(index.metadata.total_size, modules, exact=False) if index.metadata.total_size > 0 else None


def _module(tensor: str) -> str:
    """One name for all of a layer's experts, of which a checkpoint may have 100,000."""
    return tensor.partition(".experts.")[0] + "."


def _tensor_sizes(path: Path) -> dict[str, int]:
    """As served, in at most 16 bits. Nothing for a file that is not there, or is only Git LFS's pointer to it."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(length if length <= _LARGEST_HEADER else 0), type=dict[str, Any])
        header.pop("__metadata__", None)
        sizes = {name: int(each["data_offsets"][1] - each["data_offsets"][0]) for name, each in header.items()}
        return {name: size // 2 if header[name]["dtype"] == "F32" else size for name, size in sizes.items()}
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        return {}
