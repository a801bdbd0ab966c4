"""GPU cards: presets, and a user's own in a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from loadgen.core.errors import InputError, suggest
from loadgen.core.user_files import UserFile, read_user_file

# Compute capability 8.0 and 8.6, 8.9, 9.0, 10, and 12. vLLM picks its kernels by it.
Generation = Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx"]
Math = Literal["bf16", "int8", "fp8", "fp4"]  # the format in which both sides of a product are multiplied

_SPEED_UPS: dict[Generation, dict[Math, int]] = {  # over BF16, on the data sheet
    "ampere": {"int8": 2},
    "ada": {"int8": 2, "fp8": 2},
    "hopper": {"int8": 2, "fp8": 2},
    "blackwell": {"int8": 2, "fp8": 2, "fp4": 4},
    "blackwell-rtx": {"int8": 2, "fp8": 2, "fp4": 4},
}
_NVLINK_GB_S = 100


class Card(UserFile):
    name: Annotated[str, Field(min_length=1)]
    memory_gib: Annotated[float, Field(ge=1, le=2048)]  # as CUDA sees it
    bandwidth_gb_s: Annotated[float, Field(ge=20, le=100_000)]
    tflops: Annotated[float, Field(ge=1, le=100_000)]  # dense BF16, as a large matrix product reaches it
    watts: Annotated[float, Field(ge=10, le=10_000)]
    idle_watts: Annotated[float, Field(gt=0)] | None = None  # with a model loaded
    generation: Generation = "ampere"
    fp8: bool = False
    ecc: bool = False  # GDDR memory with error correction on, which takes about an eighth of the bandwidth
    unified: bool = False  # its memory is the host's too
    link_gb_s: Annotated[float, Field(gt=0)] = 25  # each way between two cards; this is PCIe 4
    host_link_gb_s: Annotated[float, Field(gt=0)] = 25  # each way between host memory and the card, as copies reach it
    multiprocessors: Annotated[int, Field(ge=1, le=10_000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _generation_and_fp8_follow_each_other(cls, given: Any) -> Any:
        """Of the cards with FP8, those with stacked memory reach 2,000 GB/s."""
        if not isinstance(given, dict):
            return given
        if "generation" in given:
            return {"fp8": given["generation"] != "ampere"} | given
        bandwidth = given.get("bandwidth_gb_s")
        stacked = isinstance(bandwidth, int | float) and bandwidth >= 2000
        return given | {"generation": "hopper" if stacked else "ada"} if given.get("fp8") is True else given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.idle_watts and self.idle_watts >= self.watts:
            raise ValueError("idle_watts must be less than watts")
        if self.fp8 != self.multiplies_in("fp8"):
            raise ValueError(f"fp8 does not go with the generation {self.generation}, so leave it out")
        return self

    @property
    def multiprocessor_count(self) -> int:
        """Where it is not given, that of a card of its generation with as much arithmetic."""
        if self.multiprocessors:
            return self.multiprocessors
        alike = (card for card in CARDS.values() if card.generation == self.generation)
        nearest = min(alike, key=lambda card: abs(card.tflops - self.tflops))
        return max(1, round((nearest.multiprocessors or 0) * self.tflops / nearest.tflops))

    @property
    def has_nvlink(self) -> bool:
        """A bridge between two RTX 3090s is hardly quicker than PCIe 5, and counts as that."""
        return self.link_gb_s >= _NVLINK_GB_S

    def multiplies_in(self, math: Math) -> bool:
        """Where it does not, vLLM keeps the weights in their format and multiplies in 16 bits."""
        return math == "bf16" or math in _SPEED_UPS[self.generation]

    def flops(self, math: Math = "bf16") -> float:
        return self.tflops * 1e12 * _SPEED_UPS[self.generation].get(math, 1)


_COLUMNS = (
    "name",
    "generation",
    "memory_gib",
    "bandwidth_gb_s",
    "tflops",
    "watts",
    "link_gb_s",
    "host_link_gb_s",
    "multiprocessors",
)
_PRESETS = {  # by a pattern for the name that NVML gives
    r"RTX 3090$": ("rtx-3090", "ampere", 23.6, 936, 76, 350, 25, 25, 82),
    r"RTX 4090$": ("rtx-4090", "ada", 23.5, 1008, 168, 450, 25, 25, 128),
    r"RTX 5090$": ("rtx-5090", "blackwell-rtx", 31.4, 1792, 232, 575, 50, 50, 170),
    r"RTX PRO 6000 Blackwell Workstation": ("rtx-pro-6000", "blackwell-rtx", 95.0, 1792, 418, 600, 50, 50, 188),
    r"\bL4$": ("l4", "ada", 22.0, 300, 71, 72, 25, 25, 58),
    r"\bL40S$": ("l40s", "ada", 44.4, 864, 269, 350, 25, 25, 142),
    r"\bA10G$": ("a10g", "ampere", 22.0, 600, 69, 300, 25, 25, 80),
    r"A100-SXM4-80GB": ("a100-sxm", "ampere", 79.2, 2039, 265, 400, 300, 25, 108),
    r"A100 80GB PCIe": ("a100-pcie", "ampere", 79.2, 1935, 235, 300, 25, 25, 108),
    r"A100-SXM4-40GB": ("a100-40gb", "ampere", 39.4, 1555, 265, 400, 300, 25, 108),
    r"A100-PCIE-40GB": ("a100-pcie-40gb", "ampere", 39.4, 1555, 220, 250, 25, 25, 108),
    r"H100 (80GB HBM3|SXM)": ("h100-sxm", "hopper", 79.2, 3350, 790, 700, 450, 50, 132),
    r"H100 PCIe": ("h100-pcie", "hopper", 79.2, 2000, 496, 350, 50, 50, 114),
    r"H100 NVL": ("h100-nvl", "hopper", 93.1, 3900, 550, 400, 300, 50, 132),
    r"\bH200$": ("h200-sxm", "hopper", 139.8, 4800, 790, 700, 450, 50, 132),
    r"H200 NVL": ("h200-nvl", "hopper", 139.8, 4800, 670, 600, 450, 50, 132),
    r"\bB200$": ("b200", "blackwell", 178.4, 8000, 1696, 1000, 900, 50, 148),
    r"\bGB10$": ("dgx-spark", "blackwell-rtx", 121.7, 273, 100, 80, 25, 60, 48),
}
_FURTHER_KEYS: dict[str, dict[str, object]] = {
    "l4": {"ecc": True},
    "l40s": {"ecc": True},
    "a10g": {"ecc": True},
    "dgx-spark": {"unified": True, "idle_watts": 11},  # its watts are NVML's readings, of the GPU alone
}
CARDS = {
    row[0]: Card.model_validate(dict(zip(_COLUMNS, row, strict=True)) | _FURTHER_KEYS.get(row[0], {}))
    for row in _PRESETS.values()
}
_SHORT_NAMES = {
    "a100": "a100-sxm",
    "a100-80gb": "a100-sxm",
    "a100-sxm-40gb": "a100-40gb",
    "h200": "h200-sxm",
    "gb10": "dgx-spark",
}


def find_card(name: str) -> Card | None:
    """The preset that goes by this name, here or in NVML."""
    key = re.sub(r"[ _]", "-", name.strip().lower())
    by_nvml = (row[0] for pattern, row in _PRESETS.items() if re.search(pattern, name))
    return CARDS.get(_SHORT_NAMES.get(key, key)) or CARDS.get(next(by_nvml, ""))


def load_card(name: str | Path) -> Card:
    if card := find_card(str(name)):
        return card
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        return read_user_file(path, Card)
    raise InputError(f"The card {name} is not known. {suggest(str(name), CARDS)} Or give --card a YAML file of yours.")
