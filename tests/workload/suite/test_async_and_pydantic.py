"""A family written the way that agent frameworks write their tools."""

import asyncio
import sys

import pytest

from loadgen import InputError
from loadgen.workload.suite.families import Suite
from loadgen.workload.suite.toolbox import Toolbox
from tests.mock_vllm import Say

FAMILY = '''
import asyncio
from typing import Annotated
from pydantic import BaseModel, Field
from loadgen import Action, Call, Task, ToolError

system_prompt = "You take orders."

class Line(BaseModel):
    item: str
    count: int = Field(ge=1, description="How many.")

async def order(taken, lines: list[Line], note: Annotated[str, "For the packer."] = ""):
    """Place an order."""
    await asyncio.sleep(0)
    if not lines:
        raise ToolError("the order is empty.")
    taken += lines
    return lines[0]

tools = [order]

async def generate(rng):
    return Task("Order 3 bolts.", [])

def reference(task):
    yield Action("Ordering.", Call("order", lines=[Line(item="bolts", count=3)]))
    return "Done."

async def grade(task, answer):
    return task.state == [Line(item="bolts", count=3)]
'''


@pytest.fixture
def family(tmp_path):
    (path := tmp_path / "orders.py").write_text(FAMILY)
    return path


def test_the_model_sees_the_schema_and_hears_what_does_not_fit_it(family):
    task = Suite(str(family)).task(0)
    parameters = task.family.toolbox.schemas[0]["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["note"]["description"]) == (["lines"], "For the packer.")
    assert parameters["$defs"]["Line"]["properties"]["count"]["minimum"] == 1
    assert "equal to 1 - at `$.lines.0.count`" in task.run_tool("order", '{"lines": [{"item": "a", "count": 0}]}')
    assert task.run_tool("order", '{"lines": []}') == "Error: the order is empty."
    assert not task.grade("Done.")
    assert task.reference_conversation()[-2]["content"] == '{"item":"bolts","count":3}'
    assert task.grade("Done.")


@pytest.mark.parametrize(("count", "solved"), [(3, 4), (2, 0)])
def test_a_run_grades_it(family, server, measure, count, solved):
    call = ("order", f'{{"lines": [{{"item": "bolts", "count": {count}}}]}}')
    server.script = lambda body: Say("Done.") if body["messages"][-1]["role"] == "tool" else Say(calls=[call])
    summary = measure(tasks=str(family), agents=2, limit=4)
    assert (summary.tasks, summary.solved) == (4, solved)


def test_every_call_runs_on_one_loop_even_after_an_exit():
    loops = set()

    async def where(state, leave: bool = False):
        loops.add(asyncio.get_running_loop())
        return sys.exit() if leave else "here"

    toolbox = Toolbox([where])
    with pytest.raises(SystemExit):
        toolbox.call(None, "where", '{"leave": true}')
    assert (toolbox.call(None, "where", ""), len(loops)) == ("here", 1)


def test_an_async_reference_is_refused(family):
    family.write_text(FAMILY.replace("def reference", "async def reference").replace('    return "Done."', ""))
    with pytest.raises(InputError, match="async reference"):
        Suite(str(family))
