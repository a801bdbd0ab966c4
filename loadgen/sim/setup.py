"""A model, a card, a release and its flags as one value, which is all that a simulation knows of its server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import Release
from loadgen.core.warnings import Caveat
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.server import Server, draft_server
from loadgen.sim.sizing.start_up import size_server
from loadgen.sim.timing.profile import Hardware


@dataclass(frozen=True)
class Setup:
    model: ModelConfig
    hardware: Hardware
    flags: Flags
    release: Release
    extra_bytes: float | None = None  # more free memory than estimated, where a measured run showed it
    warnings: tuple[Caveat, ...] = ()  # what had to be assumed to arrive at it

    def with_flags(self, arguments: str | Sequence[str]) -> Self:
        return replace(self, flags=self.flags.override(arguments))

    def draft(self) -> Server:
        """The server as the flags describe it, whether or not it would start."""
        return draft_server(self.model, self.hardware.card, self.flags, self.release, self.extra_bytes or 0)

    def start(self, *, allow_doubt: bool = False) -> Server:
        """Raises `WouldNotStartError` where vLLM would not start, and `InputError` for what is not modelled."""
        server = size_server(
            self.model,
            self.hardware.card,
            self.flags,
            self.release,
            extra_bytes=self.extra_bytes,
            allow_doubt=allow_doubt,
        )
        return replace(server, warnings=(*self.release.caveats, *self.warnings, *server.warnings))
