"""Choosing the meters for the replicas' cards."""

from collections.abc import Sequence

from loadgen.live.http.client import Client
from loadgen.live.settings import Metering, place_of
from loadgen.live.telemetry.dcgm import dcgm_meters
from loadgen.live.telemetry.energy import Meter, NoEnergy
from loadgen.live.telemetry.nvml import NvmlMeter, is_this_machine


async def open_meters(clients: Sequence[Client], metering: Metering) -> list[Meter]:
    """Raises `NoEnergy`."""
    urls = [client.endpoint.api("") for client in clients]
    hosts, exporters = len({place_of(url).host for url in urls}), metering.exporters
    if 0 < len(exporters) < hosts:
        raise NoEnergy(
            f"The replicas have {hosts} host names, and --dcgm-url names only {len(exporters)}. Give it for each host "
            "name, even where two are one machine: no card is counted twice."
        )
    if exporters:
        return await dcgm_meters(clients[0], exporters, metering.cards)
    if all(map(is_this_machine, urls)):
        meter = NvmlMeter(metering.cards)
        await meter.read()
        return [meter]
    if len(urls) == 1:
        raise NoEnergy("The server is on another machine. Run loadgen there, or give --dcgm-url.")
    raise NoEnergy("A replica is on another machine. Give --dcgm-url for each machine.")
