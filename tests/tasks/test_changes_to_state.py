"""The two families that are graded on what their tools changed."""

import json

from loadgen.workload.suite.families import TASKS_PER_FAMILY, Suite


def solved(family):
    for task in map(Suite(family).task, range(TASKS_PER_FAMILY)):
        yield task, task.reference_conversation()[-1]["content"]


def call(task, tool, **arguments):
    return task.run_tool(tool, json.dumps(arguments))


def test_a_needless_edit_fails_until_it_is_undone():
    for task, answer in solved("codebase"):
        call(task, "edit_file", path="README.md", old="Back-office", new="Front-office")
        assert "README.md" in call(task, "run_checks")
        assert not task.grade(answer)
        call(task, "edit_file", path="README.md", old="Front-office", new="Back-office")
        assert task.grade(answer)


def test_comments_and_spacing_are_forgiven_but_wrong_code_is_not():
    for task, answer in solved("codebase"):
        files, path = task.task.state.files, task.task.state.to_change[0]
        fixed = files[path]
        files[path] = fixed.replace(" = ", "=") + "\n\n# fixed\n"
        assert task.grade(answer)
        files[path] = fixed.rstrip() + " + 1\n"
        assert not task.grade(answer)


def test_checks_fail_before_the_fix_and_an_ambiguous_edit_is_refused():
    task = Suite("codebase").task(0)
    assert call(task, "run_checks").startswith("FAILED test_")
    assert "must occur exactly once" in call(task, "edit_file", path="README.md", old="the", new="a")


def test_an_action_too_many_fails_even_if_it_is_reported():
    for task, answer in solved("support_desk"):
        receipt = call(task, "cancel_order", order_id=task.task.state.orders[0].order_id)
        assert not task.grade(f"{answer} {receipt}")


def test_a_wrong_amount_address_reason_or_code_fails():
    for task, answer in solved("support_desk"):
        assert task.grade(answer.lower())
        assert not task.grade(answer.replace("CF-", "CF-1"))
        changes = task.task.state.changes
        code = next(iter(changes))
        changes[code] = changes[code]._replace(detail=changes[code].detail + "0")
        assert not task.grade(answer)
