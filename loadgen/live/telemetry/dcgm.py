"""Other machines' cards, through NVIDIA's DCGM exporter."""

import re
from collections import defaultdict
from collections.abc import Sequence

from loadgen.core.errors import InputError
from loadgen.live.concurrency import together
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import metrics_page
from loadgen.live.telemetry.energy import Meter, NoEnergy, Reading, cards_named
from loadgen.live.telemetry.metrics import read_samples

_MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_WATTS = "DCGM_FI_DEV_POWER_USAGE"
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_WANTED_LINE = re.compile(rf"^(?:{_MILLIJOULES}|{_WATTS}|{_UTILIZATION})[{{ ].*", re.MULTILINE)


class _ExportedCard:
    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.values: dict[str, float] = {}


class DcgmMeter:
    source = "DCGM"
    interval_s = 0.5
    refreshes_slowly = True

    def __init__(self, client: Client, url: str, uuids: Sequence[str], card: str | None) -> None:
        self.card = card
        self._client = client
        self._url = url
        self._uuids = uuids

    async def read(self) -> Reading:
        cards = await _read_cards(self._client, self._url)

        def of_all_cards(name: str) -> list[float]:
            values = [cards[uuid].values[name] for uuid in self._uuids if name in cards[uuid].values]
            return values if len(values) == len(self._uuids) else []

        return Reading.of_cards(*map(of_all_cards, (_MILLIJOULES, _WATTS, _UTILIZATION)))


async def dcgm_meters(client: Client, exporters: Sequence[str], gpus: Sequence[str]) -> list[Meter]:
    """An index in `gpus` means that card of every machine. A card that two exporters show belongs to the first."""
    pages = await together(_read_cards(client, url) for url in exporters)
    indices = {uuid: card.labels.get("gpu", "") for page in pages for uuid, card in page.items()}
    if not gpus and any(len(page) > 1 or "GPU_I_ID" in card.labels for page in pages for card in page.values()):
        raise NoEnergy(
            "--dcgm-url shows several cards or MIG slices, and others may use some of them. Name the server's cards "
            "with --gpu, or give --gpu all."
        )
    try:
        wanted = set(cards_named(gpus, indices) if gpus else indices)
    except ValueError as error:
        raise InputError(f"--gpu {','.join(gpus)}: at --dcgm-url, {error}.") from error
    meters: list[Meter] = []
    for url, page in zip(exporters, pages, strict=True):
        if own := sorted(wanted & page.keys()):
            meters.append(DcgmMeter(client, url, own, page[own[0]].labels.get("modelName")))
            wanted -= set(own)
    return meters


async def _read_cards(client: Client, url: str) -> dict[str, _ExportedCard]:
    """By UUID, since the exporter repeats a card's figures for each of its MIG slices."""
    shown = client.endpoint.mask(url)
    try:
        samples = list(read_samples(await client.get(metrics_page("--dcgm-url", url)), _WANTED_LINE))
    except (RequestFailure, ValueError) as error:
        raise NoEnergy(f"--dcgm-url {shown} cannot be read: {error}") from error
    if not samples:
        raise NoEnergy(f"--dcgm-url {shown} exports neither {_MILLIJOULES} nor {_WATTS}.")
    cards: dict[str, _ExportedCard] = defaultdict(_ExportedCard)
    for name, labels, value, *_ in samples:
        card = cards[labels.get("UUID") or f"{labels.get('gpu')} at {shown}"]
        card.labels, card.values[name] = labels, value
    return cards
