"""How far a simulated rate may be off, from the errors that were measured on servers like it."""

from collections.abc import Mapping
from math import exp, expm1, hypot, log, log1p

from loadgen.core.accuracy import Calibration, Drafts, Status
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.defaults import fitted
from loadgen.sim.timing.profile import Coverage, Hardware, ModelIdentity, Profile

# Profiles from plain runs miss nine in ten runs of agents by less (benchmarks/timing/check.py). A profile that was held
# against only one or two runs may show a smaller error by luck.
LEAST_PROFILE_ERROR = 0.08
UNMEASURED_LINK = 0.7  # assumed: no run had its GPUs joined by PCIe, and collectives may take half or twice the time
UNMEASURED_DESIGN = 0.25  # assumed: nor a pipeline, engines that share experts, or sparse attention


def judge(
    server: Server,
    hardware: Hardware,
    coverage: Coverage,
    step_time: Mapping[str, float] | None,
    drafts: Drafts | None = None,
) -> tuple[Calibration, list[Caveat]]:
    """A run's calibration, and the warnings that go with it."""
    status: Status = "data_sheet"
    width, ratio_width = default_widths(server, step_time or {})
    profile, warnings = hardware.profile, []
    if profile:
        beyond = list(coverage.beyond(profile.coverage))
        if not ModelIdentity.of(server.model).is_like(profile.model):
            beyond.insert(0, f"another model than {profile.model.name}")
        if profile.vllm_version != server.release.version:
            beyond.insert(0, str(server.release))
        own_width = _worst_miss(profile)
        if beyond:
            status, width, ratio_width = "extrapolated", max(width, own_width), max(ratio_width, own_width)
            warnings.append(
                Caveat(
                    Kind.EXTRAPOLATED,
                    f"The profile never saw {', or '.join(beyond)}, so the range is no narrower than without one.",
                    "To narrow it, give `loadgen calibrate` runs like this one.",
                )
            )
        else:
            status = "fitted" if profile.basis == "published" else "calibrated"
            width = ratio_width = own_width
    below, above = (hypot(width, log(speed)) for speed in (drafts.speed_range if drafts else (1, 1)))
    calibration = Calibration(
        status=status,
        profile=hardware.profile_name,
        error=profile.error if profile and status == "calibrated" else None,
        profile_error=profile.error if profile else None,
        rate_factors=(round(exp(-below), 3), round(exp(above), 3)),
        drafts=drafts,
        ratio_error=round(expm1(ratio_width), 3),
    )
    return calibration, warnings


def kinds_of(server: Server) -> list[str]:
    """The most particular comes last."""
    experts = any(layer.experts for layer in server.model.layer_counts)
    kind = f"{'experts' if experts else 'dense'}, {gpus_of(server)}"
    return [kind] if server.graphs.fused else [kind, "without torch.compile"]


def gpus_of(server: Server) -> str:
    return "one GPU" if server.model.gpus == 1 else "several GPUs"


def default_widths(server: Server, step_time: Mapping[str, float]) -> tuple[float, float]:
    """In logarithms: of the rate, and of its ratio to that of another setting."""
    errors, spread = fitted().errors, server.model.parallelism
    sparse = any(layer.attention and layer.attention.indexer for layer in server.model.layer_counts)
    unmeasured = hypot(
        UNMEASURED_LINK * step_time.get("collectives", 0) * (not server.card.has_nvlink),
        UNMEASURED_DESIGN * (sparse or spread.pipeline > 1 or spread.data > 1),
    )
    new_card = errors.new_card if server.card.name not in errors.cards else 0
    seen = max(new_card, *(errors.by_kind[kind] for kind in kinds_of(server)))
    width = hypot(seen, host_width(step_time), unmeasured)
    return width, hypot(errors.ratio[gpus_of(server)], unmeasured)


def host_width(step_time: Mapping[str, float]) -> float:
    """How far the speed of the host's CPU may move a rate, in its logarithm."""
    return fitted().errors.host * step_time.get("host", 0)


def _worst_miss(profile: Profile) -> float:
    """In its logarithm. The runs may be of several settings, so it holds for ratios too."""
    misses = [miss for fit in profile.runs for miss in (fit.error, fit.held_out_error or 0)]
    return max(abs(log1p(miss)) for miss in (LEAST_PROFILE_ERROR, *misses))
