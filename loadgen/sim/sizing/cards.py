"""GPU cards: presets, and a user's own in a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from loadgen.core.errors import InputError, suggest
from loadgen.core.user_files import UserFile, read_user_file


class Card(UserFile):
    name: Annotated[str, Field(min_length=1)]
    memory_gib: Annotated[float, Field(ge=1, le=2048)]  # as CUDA sees it
    bandwidth_gb_s: Annotated[float, Field(ge=20, le=100_000)]
    tflops: Annotated[float, Field(ge=1, le=100_000)]  # dense BF16, as a large matrix product reaches it
    watts: Annotated[float, Field(ge=10, le=10_000)]
    idle_watts: Annotated[float, Field(gt=0)] | None = None  # with a model loaded
    fp8: bool = False
    link_gb_s: Annotated[float, Field(gt=0)] = 25  # each way between two cards; this is PCIe 4

    @model_validator(mode="after")
    def _idles_below_its_limit(self) -> Self:
        if self.idle_watts and self.idle_watts >= self.watts:
            raise ValueError("idle_watts must be less than watts")
        return self


_COLUMNS = ("name", "memory_gib", "bandwidth_gb_s", "tflops", "watts", "fp8", "link_gb_s")
_PRESETS = {  # by a pattern for the name that NVML gives
    r"RTX 3090$": ("rtx-3090", 23.6, 936, 76, 350, False, 25),
    r"RTX 4090$": ("rtx-4090", 23.5, 1008, 168, 450, True, 25),
    r"RTX 5090$": ("rtx-5090", 31.4, 1792, 232, 575, True, 50),
    r"RTX PRO 6000 Blackwell Workstation": ("rtx-pro-6000", 95.0, 1792, 418, 600, True, 50),
    r"\bL4$": ("l4", 22.0, 300, 71, 72, True, 25),
    r"\bL40S$": ("l40s", 44.4, 864, 269, 350, True, 25),
    r"\bA10G$": ("a10g", 22.0, 600, 69, 300, False, 25),
    r"A100-SXM4-80GB": ("a100-sxm", 79.2, 2039, 265, 400, False, 300),
    r"H100 (80GB HBM3|SXM)": ("h100-sxm", 79.2, 3350, 790, 700, True, 450),
    r"H100 PCIe": ("h100-pcie", 79.2, 2000, 496, 350, True, 50),
    r"\bH200$": ("h200-sxm", 139.8, 4800, 790, 700, True, 450),
    r"\bB200$": ("b200", 178.4, 8000, 1696, 1000, True, 900),
    r"\bGB10$": ("dgx-spark", 119.7, 273, 100, 140, True, 25),
}
CARDS = {row[0]: Card.model_validate(dict(zip(_COLUMNS, row, strict=True))) for row in _PRESETS.values()}
_SHORT_NAMES = {"a100": "a100-sxm", "a100-80gb": "a100-sxm", "h200": "h200-sxm", "gb10": "dgx-spark"}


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
