"""Choosing the meters for the replicas' cards, so that each card is counted once."""

import re
from collections.abc import Sequence

from loadgen.core.errors import InputError
from loadgen.live.concurrency import together
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import Metering, metrics_page, place_of
from loadgen.live.telemetry.dcgm import DcgmMeter
from loadgen.live.telemetry.energy import Meter, NoEnergy
from loadgen.live.telemetry.metrics import read_samples
from loadgen.live.telemetry.nvml import NvmlMeter, is_this_machine

_CARD_LINE = re.compile(r"^DCGM_FI_DEV_(?:TOTAL_ENERGY_CONSUMPTION|POWER_USAGE)[{ ].*", re.MULTILINE)


async def open_meters(clients: Sequence[Client], metering: Metering) -> tuple[list[Meter], list[str]]:
    """The meters, and warnings about what they may miss. Raises `NoEnergy`."""
    urls = [client.endpoint.api("") for client in clients]
    exporters = metering.exporters
    meters: list[Meter]
    if len(exporters) > 1:
        meters = await _without_overlap(clients[0], exporters, set(metering.gpus))
    elif exporters:
        meters = [DcgmMeter(clients[0], exporters[0], metering.gpus)]
    elif all(map(is_this_machine, urls)):
        meters = [NvmlMeter(metering.gpus)]
    elif len(urls) == 1:
        raise NoEnergy("The server is on another machine. Run loadgen there, or give --dcgm-url.")
    else:
        raise NoEnergy("A replica is on another machine. Give --dcgm-url for each machine.")
    for meter in meters:
        await meter.read()
    hosts = len({place_of(url).host for url in urls})
    too_few = (
        f"The replicas have {hosts} host names and --dcgm-url names {len(exporters)}, so the energy may leave out some "
        "of their cards. Give --dcgm-url for each machine."
    )
    return meters, [too_few] if 0 < len(exporters) < hosts else []


async def _without_overlap(client: Client, exporters: Sequence[str], wanted: set[str]) -> list[Meter]:
    """An index in `wanted` means that card of every machine. A card that two exporters show belongs to the first."""
    meters: list[Meter] = []
    counted: set[str] = set()
    names: set[str] = set()
    for url, cards in zip(exporters, await together(_cards(client, url) for url in exporters), strict=True):
        names |= {*cards, *cards.values()}
        own = {uuid for uuid, index in cards.items() if not wanted or wanted & {uuid, index}} - counted
        counted |= own
        if own:
            meters.append(DcgmMeter(client, url, sorted(own) if wanted or len(own) < len(cards) else ()))
    if unknown := wanted - names:
        raise InputError(f"--gpu {','.join(sorted(unknown))}: no exporter has such a card.")
    return meters


async def _cards(client: Client, url: str) -> dict[str, str]:
    """Each card's index, by its UUID."""
    shown = client.endpoint.mask(url)
    try:
        samples = list(read_samples(await client.get(metrics_page("--dcgm-url", url)), _CARD_LINE))
    except (RequestFailure, ValueError) as error:
        raise NoEnergy(f"--dcgm-url {shown} cannot be read: {error}") from error
    if not samples or not all(sample.labels.get("UUID") for sample in samples):
        raise NoEnergy(f"--dcgm-url {shown} shows no card's power under its UUID. Check that it is a DCGM exporter.")
    return {sample.labels["UUID"]: sample.labels.get("gpu", "") for sample in samples}
