"""What is known of a card before anyone has measured it. The scripts in benchmarks/timing write both files."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loadgen.sim.sizing.cards import Card
from loadgen.sim.timing.terms import Curve, Terms

KERNELS, FITTED = Path(__file__).with_name("kernels.json"), Path(__file__).with_name("fitted.json")
DESKTOP = "desktop"
PCIE_5_GB_S = 50
STACKED_MEMORY_GB_S = 1500
STACKED_JOULES_A_GB, GDDR_JOULES_A_GB = 0.12, 0.23  # to bring a gigabyte from memory to the arithmetic
UNIFIED_JOULES_A_GB = 0.09  # set on readings of a DGX Spark (docs/evidence/cards.md)
IDLE_SHARE, BOARD_WATTS = 0.15, 20


class Errors(msgspec.Struct, kw_only=True):
    """In the logarithm of a rate: what nine in ten runs stay within, when the fit leaves them out."""

    by_kind: dict[str, float]  # of server
    new_card: float  # the same where the fit left out every run on the card
    host: float  # of the time that a step waits for the host
    ratio: dict[str, float]  # of two settings under one load, by the GPUs of a server
    cards: list[str]  # that the runs were on


class Fitted(msgspec.Struct, kw_only=True):
    terms: dict[str, float]
    by_family: dict[str, dict[str, float]]  # the terms that differ between families of cards
    errors: Errors


@cache
def fitted() -> Fitted:
    return msgspec.json.decode(FITTED.read_bytes(), type=Fitted)


def default_terms(card: Card) -> Terms:
    own = {name: value for family in families_of(card) for name, value in fitted().by_family.get(family, {}).items()}
    terms = card_terms(card, fitted().terms | own)
    return replace(terms, idle_power=card.idle_watts / card.watts) if card.idle_watts else terms


def card_terms(card: Card, values: Mapping[str, float]) -> Terms:
    """Two of the values are multiples of what is usual for such a card, since power limits differ so much."""
    stacked = card.bandwidth_gb_s >= STACKED_MEMORY_GB_S and card.generation != "blackwell-rtx"
    joules_a_gb = UNIFIED_JOULES_A_GB if card.unified else STACKED_JOULES_A_GB if stacked else GDDR_JOULES_A_GB
    memory_watts = card.bandwidth_gb_s * joules_a_gb
    usual = {"memory_power": memory_watts / card.watts, "idle_power": min(0.5, IDLE_SHARE + BOARD_WATTS / card.watts)}
    return Terms(**{name: value * usual.get(name, 1) for name, value in values.items()}, kernels=_kernel_curves(card))


def families_of(card: Card) -> list[str]:
    """An RTX card mostly sits in a desktop, whose cores launch kernels sooner than those of a data centre."""
    return [family_of(card), *[DESKTOP] * card.name.startswith("rtx")]


def family_of(card: Card) -> str:
    """Ampere's cards with GDDR memory are built like Ada's, and not like the A100."""
    return "ada" if card.generation == "ampere" and card.bandwidth_gb_s < STACKED_MEMORY_GB_S else card.generation


def _kernel_curves(card: Card) -> dict[str, Curve]:
    """What was not measured on the A100 is taken from Ada, which runs the same kernels."""
    family, kept = family_of(card), 7 / 8 if card.ecc else 1
    curves = (_curves_of("ada") if family == "ampere" else {}) | _curves_of(family)
    curves = {name: replace(curve, bandwidth=kept * curve.bandwidth) for name, curve in curves.items()}
    if card.has_nvlink:
        return {name: curve for name, curve in _curves_of("ampere").items() if "all-reduce" in name} | curves
    return curves | _curves_of("pcie-5" if card.link_gb_s >= PCIE_5_GB_S else "pcie-4")


@cache
def _curves_of(family: str) -> dict[str, Curve]:
    curves = msgspec.json.decode(KERNELS.read_bytes(), type=dict[str, Curve])
    return {key.split()[1]: curve for key, curve in curves.items() if key.split()[0] == family}
