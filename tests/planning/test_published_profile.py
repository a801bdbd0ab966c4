import loadgen
from loadgen.study.scenario.shipped import SHIPPED


def test_a_plan_says_that_its_profile_comes_from_published_figures(tmp_path):
    plan = loadgen.plan(
        "qwen3.5-27b-int4",
        loadgen.Load(limit=2),
        profiles=[SHIPPED / "rtx4090/profile.json"],
        sweep=loadgen.Sweep(agents=[1], speculation=["none"], map=False),
        out=tmp_path / "plan",
    )
    assert any("published figures" in warning for warning in plan.warnings)
