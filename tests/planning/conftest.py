import json
from itertools import count

import pytest

from loadgen.planning import capacity, check
from loadgen.planning.options import Sweep
from loadgen.planning.plan import plan
from loadgen.report.plan.document import plan_document
from loadgen.report.saving import as_markdown
from loadgen.workload.load import Load


def said(result):
    """All that its Markdown says."""
    return " ".join(as_markdown(plan_document(result)).replace("\\", "").split())


@pytest.fixture(scope="module", autouse=True)
def short_windows():
    """The tasks here are short and alike, so fewer steps show their rates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity, "WINDOW_STEPS", {"quick": (60, 4), "sure": (120, 6)})
        patch.setattr(capacity, "SHORT_REPLY", 0)
        patch.setattr(check, "ENOUGH_STEPS", 100)
        yield


@pytest.fixture(scope="session")
def write_trace(tmp_path_factory):
    """Tasks of three steps, whose contexts end near 3,000 tokens unless `new_tokens` says otherwise."""

    def write(tasks=8, new_tokens=lambda task: 600 + 37 * task, output_tokens=60, **keys):
        path = tmp_path_factory.mktemp("trace") / "workload.jsonl"
        lines = (
            {
                "family": "f",
                "prefix_tokens": 500,
                "steps": [{"new_tokens": new_tokens(task), "output_tokens": output_tokens}] * 3,
                **{key: value(task) for key, value in keys.items()},
            }
            for task in range(tasks)
        )
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return write


@pytest.fixture(scope="session")
def small_plan(write_trace, tmp_path_factory):
    """By default the 27B hybrid on an RTX 4090 and vLLM 0.32, in this process, without the map or the search."""
    folder, numbers, trace = tmp_path_factory.mktemp("plans"), count(), write_trace()

    def make(model="qwen3.5-27b-int4", *, flags="", load=None, sweep=None, **others):
        load = load or {}
        source = {} if "tasks" in load or "like" in others else {"trace": trace}
        return plan(
            model,
            Load(**source | load),
            vllm_flags=flags.split() if isinstance(flags, str) else flags,
            sweep=Sweep(
                **{"agents": [1, 2], "speculation": ["none", "mtp-1"], "map": False, "search": False} | (sweep or {})
            ),
            **{"cards": ["rtx-4090"], "vllm_version": "0.32", "workers": 1, "out": folder / str(next(numbers))}
            | others,
        )

    return make
