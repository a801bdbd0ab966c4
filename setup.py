"""Compiles the simulator's engine with mypyc. Where that fails, the same files are installed as plain Python."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SIM = Path("loadgen/sim")
LEFT_AS_PYTHON = ("__init__.py", "batch.py")  # mypyc makes no class that msgspec defines
COMPILED = [
    *(path for path in sorted(SIM.glob("engine/**/*.py")) if path.name not in LEFT_AS_PYTHON),
    SIM / "fleet/agents.py",
    SIM / "fleet/replicas.py",
]
MYPY_FLAGS = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages"]


def report_slower(cause: BaseException) -> None:
    print(f"The simulator is not compiled, and will be slower: {cause!r}", file=sys.stderr)


class BuildAllOrNone(build_ext):
    """The modules share one library, so a part of them would be worse than none."""

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            report_slower(error)
            for path in self.get_outputs():
                Path(path).unlink(missing_ok=True)
            self.distribution.ext_modules = []


class WheelOfWhatWasBuilt(bdist_wheel):
    """It is tagged for this Python and machine only if it holds compiled files."""

    def run(self) -> None:
        self.run_command("build")
        self.root_is_pure = not self.distribution.has_ext_modules()
        super().run()


def extensions() -> list[Extension]:
    """An editable install gets none, since they would hide every later edit."""
    if "bdist_wheel" not in sys.argv:
        return []
    try:
        from mypyc.build import mypycify

        return mypycify([*MYPY_FLAGS, *map(str, COMPILED)], group_name="loadgen.sim.engine", debug_level="0")
    except (ImportError, SystemExit) as error:
        report_slower(error)
        return []


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildAllOrNone, "bdist_wheel": WheelOfWhatWasBuilt})
