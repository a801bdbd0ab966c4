"""Whether an arm's flags mean on one release of vLLM what they meant on the release that they were written for."""

from collections.abc import Iterator
from contextlib import suppress

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.release_checks import foreign_flags
from loadgen.core.vllm.releases.release import Release, nearest_release
from loadgen.study.arm import Arm
from loadgen.study.scenario.scenario import Scenario

_BLOCKS = "num-gpu-blocks-override"


def why_not_on(release: Release, scenario: Scenario, arm: Arm) -> str | None:
    return next(_problems(release, scenario, arm), None)


def why_not_on_server(version: str | None, scenario: Scenario, arm: Arm) -> str | None:
    """A scenario for one release can be measured on any. One that compares releases needs each of them."""
    if version is None:
        return None
    release, compares = nearest_release(version), len({each.stated_version for each in scenario.arms}) > 1
    if compares and arm.stated_version not in (None, release.asked_for):
        cure = "a url where that release runs" if arm.url else "a `start` of its own that runs that release"
        return f"It is for vLLM {arm.stated_version}, and its server is {release.asked_for}. Give the arm {cure}."
    return None if arm.url else why_not_on(release, scenario, arm)


def _problems(release: Release, scenario: Scenario, arm: Arm) -> Iterator[str]:
    flags = arm.flags or Flags()
    if not release.stands_for:
        foreign = foreign_flags(flags.without(*scenario.other_flags), release, "set vllm_version to")
        yield from (sentence for _, sentence in foreign)
    written_for = nearest_release(arm.written_for)
    if flags.text(_BLOCKS) and not arm.most_kv_tokens and written_for != release:
        before, now = (_block_size(scenario, flags, each) for each in (written_for, release))
        if before != now:
            yield (
                f"--{_BLOCKS} counts blocks, and they have another size on {release} than on {written_for}, which the "
                f"scenario is taken to be written for. Set `vllm_version: {written_for.version}` to stay on that "
                f"release, or `vllm_version: {release.version}` if the count is right for this one. "
                "--kv-cache-memory-bytes means the same on both."
            )


def _block_size(scenario: Scenario, flags: Flags, release: Release) -> object:
    """Where the model cannot be sized, only the default is known."""
    with suppress(InputError):
        return scenario.simulated_server.setup(flags, release).draft().engine.block_size
    return flags.text("block-size") or release.table.default_block_size
