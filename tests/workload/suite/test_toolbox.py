from typing import Annotated, Literal

import pytest

from loadgen import ToolError
from loadgen.workload.suite.toolbox import MAX_RESULT_CHARS, Toolbox


def repeat(log, word, times: Annotated[int, "How often."] = 1, form: Literal["text", "list"] = "text"):
    """Say a word
    again."""
    if times < 0:
        raise ToolError("too few.")
    log.append(word)
    return word * times if form == "text" else [word] * times


TOOLBOX = Toolbox([repeat])


def test_the_schema_comes_from_the_signature():
    function = TOOLBOX.schemas[0]["function"]
    assert (function["name"], function["description"]) == ("repeat", "Say a word again.")
    assert function["parameters"]["required"] == ["word"]
    assert function["parameters"]["properties"] == {
        "word": {"type": "string"},
        "times": {"type": "integer", "description": "How often.", "default": 1},
        "form": {"enum": ["list", "text"], "default": "text"},
    }


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ('{"word": "é", "times": "2"}', "éé"),
        ('{"word": "é", "form": "list"}', '["é"]'),
        ('{"word": "a", "times": -1}', "Error: too few."),
    ],
)
def test_a_call_that_fits_is_run(arguments, result):
    assert TOOLBOX.accepts("repeat", arguments)
    assert TOOLBOX.call([], "repeat", arguments) == result


@pytest.mark.parametrize(
    "arguments",
    ["", "[]", '{"word": "a', '{"word": 1}', '{"word": "a", "x": 1}', '{"word": "\ud800"}', "[" * 5000],
    ids=lambda text: ascii(text[:24]),
)
def test_broken_arguments_go_back_to_the_model(arguments):
    log = []
    result = TOOLBOX.call(log, "repeat", arguments)
    assert result.startswith("Error: the arguments for repeat")
    assert not log
    assert not TOOLBOX.accepts("repeat", arguments)


def test_an_unknown_tool_is_answered_with_the_known_ones():
    assert TOOLBOX.call([], "say", "{}") == "Error: there is no tool 'say'. The tools are: repeat."


def test_a_long_result_is_cut():
    text = TOOLBOX.call([], "repeat", '{"word": "a", "times": 50000}')
    assert text == "a" * MAX_RESULT_CHARS + "\n[cut after 20,000 characters]"


def test_functions_that_cannot_be_tools_are_refused():
    def stateless(): ...

    with pytest.raises(TypeError, match="must take the task's state"):
        Toolbox([stateless])
    with pytest.raises(ValueError, match="a name of its own"):
        Toolbox([repeat, repeat])
