"""The shell commands that start and stop an arm's server."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from loadgen.core.errors import InputError, suggest
from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import SPELLINGS
from loadgen.core.vllm.server_settings import ServerSettings
from loadgen.live.launcher import ServerCommands
from loadgen.study.scenario_file import ServerKeys

DEFAULT_PORT = 8000

_PLACEHOLDERS = ("model", "port", "flags")
_PLACEHOLDER = re.compile(r"""(?<![$\{])(["']?)\{(\w+)\}\1""")  # not ${NAME}, {{.Go}} or JSON
_VARIABLE = re.compile(r"[A-Z_][A-Z_\d]*=\S*$")
_SETTINGS = {*ServerSettings.__struct_encode_fields__, "spec-method", "spec-model", "spec-tokens"}


@dataclass(frozen=True)
class Commands:
    keys: ServerKeys
    model: str | None
    port: int
    directory: Path

    def __post_init__(self) -> None:
        for key, template in (("start", self.keys.start), ("stop", self.keys.stop or "")):
            for _, name in _PLACEHOLDER.findall(template):
                if name not in _PLACEHOLDERS:
                    raise InputError(f"server.{key} holds {{{name}}}. {suggest(name, _PLACEHOLDERS)}")
        words = self._words()
        for spelling in (re.split("[=.]", word)[0].replace("_", "-") for word in words if word.startswith("-")):
            if spelling in SPELLINGS and SPELLINGS[spelling][0] in _SETTINGS:
                raise InputError(
                    f"server.start sets {spelling}, where the controls and the simulator cannot see it. "
                    "Move it to `flags`."
                )
        if "--port" in self.keys.start and "{port}" not in self.keys.start and str(self.port) not in self.keys.start:
            raise InputError(f"server.start names another port than {self.port}. Write {{port}}, and set server.port.")

    def launch(self, flags: Flags) -> ServerCommands:
        keys = self.keys
        start = keys.start if "{flags}" in keys.start else f"{keys.start.rstrip()} {{flags}}"
        return ServerCommands(
            start=self._filled(start, flags),
            stop=keys.stop and self._filled(keys.stop, flags),
            directory=self.directory,
            environment={**flags.environment, **flags.secret_environment},
            host=keys.host,
            port=self.port,
            start_timeout=keys.start_timeout,
            stop_timeout=keys.stop_timeout,
        )

    def shown(self, flags: Flags) -> str:
        variables = (f"{name}={shlex.quote(value)}" for name, value in flags.environment.items())
        return mask_text(" ".join([*variables, self.launch(flags).start]))

    def to_record(self, flags: Flags) -> list[str]:
        """The flags, after their own variables and those that the start command sets."""
        variables = [word for word in self._words() if _VARIABLE.match(word)]
        return Flags.parse(variables).override(flags.with_environment()).with_environment()

    def program(self) -> list[str]:
        """The start command without its variables."""
        words = (word for word in self._words() if word not in ("env", "-e", "--env", "{flags}"))
        return mask_arguments([word for word in words if not _VARIABLE.match(word)])

    def _words(self) -> list[str]:
        try:
            return [word.removeprefix("--env=") for word in shlex.split(self.keys.start.replace("\\\n", " "))]
        except ValueError as error:
            raise InputError(f"server.start is not a whole shell command: {error}.") from error

    def _filled(self, template: str, flags: Flags) -> str:
        """Each value is quoted for the shell, so quotes that the user put around a placeholder are dropped."""
        values = {
            "model": shlex.quote(flags.model or self.model or "MODEL"),
            "port": str(self.port),
            "flags": shlex.join(flags.without("port").arguments(as_typed=True)),
        }
        return _PLACEHOLDER.sub(lambda match: values[match[2]], template).strip()
