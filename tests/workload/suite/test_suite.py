import re
import sys

import pytest

from loadgen import InputError
from loadgen.workload.suite.families import BUILT_IN, Suite
from tests.places import ROOT

PAGE = (ROOT / "docs/how-to/write-tasks.md").read_text(encoding="utf-8")
[EXAMPLE] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def save(source, name="my_family.py", **how):
        (tmp_path / name).write_text(source, **how)
        return str(tmp_path / name)

    return save


def test_the_default_suite_has_192_tasks_and_its_families_take_turns():
    suite = Suite()
    assert suite.size == 192
    assert tuple(suite.task(number).family.name for number in range(8)) == BUILT_IN * 2


def test_a_task_depends_on_the_seed_but_not_on_the_other_families():
    chat = Suite().task(4).reference_conversation()
    assert Suite("database").task(1).reference_conversation() == chat
    assert Suite(seed=1).task(4).reference_conversation() != chat


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_example_in_the_docs_works(save, encoding, newline):
    suite = Suite(save(EXAMPLE, "my family é.py", encoding=encoding, newline=newline))
    for task in map(suite.task, range(suite.size)):
        chat = task.reference_conversation()
        assert [message["role"] for message in chat] == ["system", "user", "assistant", "tool", "tool", "assistant"]
        assert task.grade(chat[-1]["content"])
        assert not task.grade(chat[-2]["content"])


def test_a_folder_joins_the_default_suite_and_its_helpers_are_importable(save, tmp_path):
    save("", "_stock_helper.py")
    save("import _stock_helper\n" + EXAMPLE)
    assert [family.name for family in Suite(f"default, {tmp_path}").families] == [*BUILT_IN, "my_family"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("databse", "Did you mean database"),
        ("", "not a built-in family"),
        ("missing.py", "not a built-in family"),
        ("~no-such-user/family.py", "not a built-in family"),
        ("x" * 300, "not a built-in family"),
        ("default,incident", "two families of one name"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_name_is_explained(names, message):
    with pytest.raises(InputError, match=message):
        Suite(names)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("del grade", "lacks grade"),
        ("def (", r"SyntaxError.*my_family.py, line \d+"),
        ("raise SystemExit", "SystemExit"),
        ("system_prompt = ('a',)", "not a string"),
        ("def generate(rng): return 'Hello'", "failed: TypeError: generate must return Task"),
        ("def grade(task, answer): 1 / 0", r"in my_family.py, line \d+: ZeroDivisionError"),
        ("def reference(task): yield Action('Hm.')", "needs a Call"),
        ("def reference(task): yield Action('', Call('x'))", "must return its final answer"),
        ("def reference(task):\n    while True: yield Action('', Call('x'))", "does not end"),
    ],
)
def test_a_fault_in_a_family_is_explained(save, ending, message):
    with pytest.raises(InputError, match=message):
        task = Suite(save(EXAMPLE + ending)).task(0)
        task.grade(task.reference_conversation()[-1]["content"])
