"""The advised lines against vLLM's own argument checks."""

import pytest

from loadgen.sim.sizing.presets import MODELS

pytestmark = pytest.mark.vllm
FAMILIES = [name for name in MODELS if not name.endswith(("-fp8", "-int4"))]


def check_as_vllm_does(flags):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    validate_parsed_serve_args(arguments)
    AsyncEngineArgs.from_cli_args(arguments)
    assert arguments.tool_call_parser in ("PARSER", *ToolParserManager.list_registered())
    assert arguments.reasoning_parser in ("", *ReasoningParserManager.list_registered())


@pytest.mark.parametrize("widened", [{}, {"allow_lossy": True, "host_memory": 16}])
def test_vllm_takes_a_searched_line(small_plan, widened):
    sweep = {"agents": [4], "speculation": [], "search": True} | widened
    (advice,) = small_plan(cards=["rtx-5090"], sweep=sweep).advice
    assert advice.gains or advice.worth_measuring
    check_as_vllm_does(advice.flags)
    check_as_vllm_does(advice.best_flags)


@pytest.mark.parametrize("model", FAMILIES)
def test_vllm_knows_the_parsers_of_each_preset(small_plan, model):
    sweep = {"agents": [1], "speculation": ["none"], "tensor_parallel": [1, 8, 16]}
    (advice,) = small_plan(model, cards=["b200"], load={"limit": 1}, sweep=sweep).advice
    check_as_vllm_does(advice.flags)
