"""Load a vLLM server with tool-calling agents, and report tasks an hour, cache reuse and energy.

The names in `__all__` are the whole public interface. Each is imported on first use, so that `--help` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from loadgen.core.version import __version__ as __version__

if TYPE_CHECKING:
    from loadgen.analysis.comparison.results import Comparison as Comparison
    from loadgen.analysis.run.summarize import read_summary as read_summary
    from loadgen.analysis.run.summary import Summary as Summary
    from loadgen.api import compare as compare
    from loadgen.api import diagnose as diagnose
    from loadgen.api import plan as plan
    from loadgen.api import read_steps as read_steps
    from loadgen.api import run_study as run_study
    from loadgen.api import write_report as write_report
    from loadgen.core.errors import InputError as InputError
    from loadgen.core.errors import Interrupted as Interrupted
    from loadgen.core.errors import LoadgenError as LoadgenError
    from loadgen.core.errors import ServerError as ServerError
    from loadgen.diagnosis.results import Diagnosis as Diagnosis
    from loadgen.diagnosis.results import read_diagnosis as read_diagnosis
    from loadgen.live.capture.capture import capture as capture
    from loadgen.live.run import run as run
    from loadgen.live.settings import Endpoint as Endpoint
    from loadgen.live.settings import Metering as Metering
    from loadgen.live.settings import Sampling as Sampling
    from loadgen.lossless.compare import compare_lossless as compare_lossless
    from loadgen.lossless.record import record_lossless as record_lossless
    from loadgen.planning.options import Goals as Goals
    from loadgen.planning.options import Sweep as Sweep
    from loadgen.planning.plan import map_by_context as map_by_context
    from loadgen.planning.plan import map_by_kv_size as map_by_kv_size
    from loadgen.planning.results import Plan as Plan
    from loadgen.planning.results import read_plan as read_plan
    from loadgen.sim.calibration.calibrate import calibrate as calibrate
    from loadgen.sim.simulate import simulate as simulate
    from loadgen.sim.stand_in.serve import serve as serve
    from loadgen.study.folder import read_study as read_study
    from loadgen.study.results import Study as Study
    from loadgen.workload.load import Load as Load
    from loadgen.workload.suite.family import Action as Action
    from loadgen.workload.suite.family import Call as Call
    from loadgen.workload.suite.family import Task as Task
    from loadgen.workload.suite.family import ToolError as ToolError
    from loadgen.workload.suite.final_answer import final_answer as final_answer
    from loadgen.workload.traces.inspection import inspect_trace as inspect_trace


_HOMES = {
    "analysis.comparison.results": ("Comparison",),
    "analysis.run.summarize": ("read_summary",),
    "analysis.run.summary": ("Summary",),
    "api": ("compare", "diagnose", "plan", "read_steps", "run_study", "write_report"),
    "core.errors": ("InputError", "Interrupted", "LoadgenError", "ServerError"),
    "diagnosis.results": ("Diagnosis", "read_diagnosis"),
    "live.capture.capture": ("capture",),
    "live.run": ("run",),
    "live.settings": ("Endpoint", "Metering", "Sampling"),
    "lossless.compare": ("compare_lossless",),
    "lossless.record": ("record_lossless",),
    "planning.options": ("Goals", "Sweep"),
    "planning.plan": ("map_by_context", "map_by_kv_size"),
    "planning.results": ("Plan", "read_plan"),
    "sim.calibration.calibrate": ("calibrate",),
    "sim.simulate": ("simulate",),
    "sim.stand_in.serve": ("serve",),
    "study.folder": ("read_study",),
    "study.results": ("Study",),
    "workload.load": ("Load",),
    "workload.suite.family": ("Action", "Call", "Task", "ToolError"),
    "workload.suite.final_answer": ("final_answer",),
    "workload.traces.inspection": ("inspect_trace",),
}

__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"loadgen.{module}"), name)
    raise AttributeError(f"module 'loadgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
