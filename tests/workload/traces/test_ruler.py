from loadgen.core.shape import Segment
from loadgen.workload.traces.text_replay import Ruler


def test_a_place_between_two_measured_prompts_is_interpolated():
    ruler = Ruler()
    ruler.measured((Segment("a", 100),), 300)
    ruler.measured((Segment("a", 200),), 400)
    assert ruler.length((Segment("a", 150),)) == 350
    assert ruler.measured((Segment("a", 150), Segment("b", 10)), 370) == (("a", 350), ("b", 20))


def test_tasks_agree_on_a_shared_prefix_whatever_their_own_scale():
    ruler = Ruler()
    assert ruler.measured((Segment("a", 100), Segment("b", 100)), 220) == (("a", 110), ("b", 110))
    assert ruler.measured((Segment("a", 100), Segment("c", 100)), 400) == (("a", 110), ("c", 290))
    assert ruler.measured((Segment("a", 100), Segment("d", 1)), 105) == (("a", 105),)
