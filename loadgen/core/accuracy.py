"""What a simulated run says of its own times: where they come from, and how far they may be off."""

from typing import Literal

from msgspec import Struct


class Spread(Struct, kw_only=True):
    """Tasks an hour of one simulation under several seeds. The run that is kept is the most typical."""

    seeds: int
    lowest: float
    highest: float


class Calibration(Struct, kw_only=True):
    """How far a simulated run's times can be trusted."""

    status: Literal["calibrated", "extrapolated", "data_sheet"]
    profile: str | None = None
    error: float | None = None  # in tasks an hour, as a share, and only where one was measured
    profile_error: float | None = None  # the same within the profile's range, whether or not this run lies there
    spread: Spread | None = None
    acceptance: Literal["given", "synthetic", "measured", "assumed"] | None = None  # where the draft rates come from
    rate_factors: tuple[float, float] | None = None  # a real server's tasks an hour, as multiples of the simulated
    ratio_error: float | None = None  # of the ratio between two settings on one card, as a share
