from loadgen.core.shape import Segment, StepShape, TaskShape, shared_tokens
from loadgen.planning.tasks import TaskSupply, _Repeats
from loadgen.workload.load import Load


def test_a_repeat_shares_only_what_the_originals_share():
    def task(number, *lengths):
        steps = (StepShape((Segment("chat", length),), Segment(f"out{number}", 5)) for length in lengths)
        return TaskShape(number, "f", tuple(steps))

    repeats = _Repeats([task(0, 100, 400, 900), task(1, 150)])
    first, second, third = (repeats.shape(number).steps for number in (0, 2, 4))
    assert [step.prompt_tokens for step in second] == [100, 400, 900]
    assert shared_tokens(second[1].prompt, second[2].prompt) == 400
    assert shared_tokens(first[2].prompt, second[2].prompt) == shared_tokens(second[2].prompt, third[2].prompt) == 150


def test_repeats_do_not_raise_the_cached_fraction(small_plan, write_trace):
    def cached(tasks):
        load = {"trace": write_trace(tasks, lambda task: 700), "limit": 12}
        result = small_plan("qwen3-8b", cards=["h100-sxm"], load=load, sweep={"agents": [1], "speculation": ["none"]})
        return result.rows[0].summary.cached_fraction, any("repeated" in warning for warning in result.warnings)

    (repeated, warned), (distinct, needlessly) = cached(2), cached(12)
    assert (repeated, warned, needlessly) == (distinct, True, False)


def test_recorded_arrivals_do_not_hold_back_the_capacity(write_trace):
    supply = TaskSupply(Load(trace=write_trace(arrival_s=lambda task: 1000 * task), rate=60), None)
    assert {task.arrival_s for task in supply.take(20)} == {None}
    assert any("arrival times are left out" in warning for warning in supply.warnings())
    arrivals = [task.arrival_s for task in supply.arriving(1)]
    assert 45 < arrivals[-1] / len(arrivals) < 75
