"""What a simulated run says of its own times: where they come from, and how far they may be off."""

from typing import Literal

from msgspec import Struct

Status = Literal["calibrated", "fitted", "extrapolated", "data_sheet"]

STATUS_WORDS: dict[Status, str] = {  # the surest first
    "calibrated": "calibrated",
    "fitted": "fitted to published figures",
    "extrapolated": "extrapolated from a profile",
    "data_sheet": "without a profile",
}


class Spread(Struct, kw_only=True):
    """Tasks an hour of one simulation under several seeds. The run that is kept is the most typical."""

    seeds: int
    lowest: float
    highest: float


class Calibration(Struct, kw_only=True):
    """How far a simulated run's times can be trusted."""

    status: Status
    profile: str | None = None
    error: float | None = None  # in tasks an hour, as a share, and only where one was measured on held-out runs
    profile_error: float | None = None  # the profile's worst miss, whether or not this run lies within its range
    spread: Spread | None = None
    acceptance: Literal["given", "synthetic", "measured", "assumed"] | None = None  # where the draft rates come from
    rate_factors: tuple[float, float] | None = None  # a real server's tasks an hour, as multiples of the simulated
    ratio_error: float | None = None  # of the ratio between two settings on one card, as a share
