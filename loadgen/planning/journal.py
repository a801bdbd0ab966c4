"""The simulations of an unfinished plan, kept so that the same command goes on where it was interrupted."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import msgspec

from loadgen.core.files import JsonLinesFile, numbered_lines
from loadgen.core.warnings import read_warning
from loadgen.planning.points import PointJob, PointResult

_FILES = "simulations-*.jsonl"


def is_unfinished(folder: Path | None) -> bool:
    return folder is not None and any(folder.glob(_FILES))


class Journal:
    """A result is found again only by everything that it depends on, so a changed command reuses what still holds."""

    def __init__(self, folder: Path) -> None:
        self._version = version("agent-loadgen")
        self._paths = sorted(folder.glob(_FILES))
        lines = (line for path in self._paths for _, line in numbered_lines(path) if line.endswith("\n"))
        self._kept = dict(
            msgspec.json.decode(line, type=tuple[str, PointResult], dec_hook=read_warning) for line in lines
        )
        self._paths.append(folder / _FILES.replace("*", str(len(self._paths) + 1)))
        self._file = JsonLinesFile(self._paths[-1])

    def find(self, job: PointJob) -> PointResult | None:
        return self._kept.get(self._key(job)) if self._kept else None

    def keep(self, job: PointJob, result: PointResult) -> None:
        self._file.add((self._key(job), result))

    def close(self, *, finished: bool) -> None:
        self._file.close()
        for path in self._paths if finished else ():
            path.unlink()

    def _key(self, job: PointJob) -> str:
        point, setting = job.point, job.point.setting
        setup, flags = setting.setup, setting.server.flags.with_environment()
        server = (setup.model, setup.hardware, setup.release, setup.extra_bytes, flags, setting.acceptance, point.roomy)
        load = (point.agents, point.deployment, job.seed, job.solve_rate, job.people and job.people.think_s)
        digest = sha256(repr((self._version, server, load)).encode())
        digest.update(msgspec.msgpack.encode(job.tasks))
        return digest.hexdigest()
