import pytest
from msgspec.structs import replace

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.run.summarize import summarize
from loadgen.core.accuracy import Calibration
from loadgen.core.run_folder import write_run
from loadgen.report.conclusion import Contest, reasons, verdict
from loadgen.report.units import signed_percent
from tests.analysis.made_up_runs import MTP, made_up_run
from tests.places import RECORDINGS

HOST = RECORDINGS / "host-a"


def published(per_hour, *, short=0, none=0, **more):
    def cached(task):
        return 1200 if task < short * 192 else 0 if task >= (1 - none) * 192 else 1600

    return made_up_run(3600 * 117 / per_hour, solved=set(range(117)), cached=cached, **more)


BASELINE = published(752, joules=1813 * 117)
CANDIDATE = published(330, short=0.51, none=0.333, kv=19_727, args=MTP)
CONTROL = published(467, short=0.01, none=0.162, kv=19_521)


def sentences(candidate, control=None, baseline=BASELINE, **from_study):
    comparison = replace(compare_runs([baseline], [candidate], control=[control] if control else []), **from_study)
    summaries = summarize(baseline), summarize(candidate), control and summarize(control)
    contest = Contest(comparison, "MTP 1", "plain", *summaries)
    return [verdict(contest), *reasons(contest)]


@pytest.fixture
def compare(command, tmp_path):
    def compare(baseline, candidate, *options):
        for name, run in (("old", baseline), ("new", candidate)):
            if not (tmp_path / name).exists():
                (tmp_path / name).mkdir()
                write_run(tmp_path / name, run)
        ended = command("compare", "old", "new", *options)
        return ended if "--json" in options else ended._replace(out=" ".join(ended.out.split()))

    return compare


def test_the_published_study_in_words():
    assert sentences(CANDIDATE, CONTROL, plain_change=532 / 392 - 1, reverse_control=790, turning_acceptance=0.62) == [
        "Slower: MTP 1 solves 56% fewer tasks an hour than plain (−57% to −55%), "
        "though it makes 36% more tokens a second on short prompts.",
        "Two thirds of the loss comes from its KV cache, which is 46% smaller.",
        "The rest is lost prefix reuse: speculation recomputes the last cached block in 51% of its steps.",
        "With as large a KV cache as the baseline's, it solves 5% more tasks an hour.",
        "In simulation, it breaks even when 62% of its first draft tokens are accepted.",
    ]


def test_drafts_are_not_credited_with_what_other_flags_gained():
    alone = sentences(published(900, args=MTP), speculation="mtp-1")
    assert alone[-1].startswith("In simulation, MTP 1 cannot lose here")
    both = sentences(published(900, args=[*MTP, "--max-num-seqs", "7"]), speculation="mtp-1")
    assert both[-1].startswith("In simulation, together with the other changes, MTP 1 cannot lose here")


def test_a_result_that_no_acceptance_would_turn():
    assert "would lose even if every draft" in sentences(CANDIDATE, acceptance_can_turn=False)[-1]
    assert "would win even if no draft" in sentences(published(900, args=MTP), acceptance_can_turn=False)[-1]


def test_drafting_is_blamed_only_where_it_is_the_one_difference():
    control = published(760, kv=27_190)
    text = sentences(published(648, kv=27_405, args=MTP), control)
    assert text[1].startswith("None of the loss comes from its KV cache") and "cost of drafting" in text[2]
    text = " ".join(sentences(published(648, kv=27_405, args=[*MTP, "--enforce-eager"]), control))
    assert "differ in 2 settings, so the verdict is on the two servers" in text and "drafting" not in text


def test_without_a_control_memory_is_only_a_suspect():
    _, suspect, cure = sentences(CANDIDATE)
    assert "46% smaller" in suspect and cure.startswith("A control would say")


def test_a_smaller_cache_alone_is_its_own_control():
    assert sentences(CONTROL)[-1].endswith("16% of its steps compute their history again, against 0%.")


@pytest.mark.parametrize(("plain_change", "said"), [(-0.3, False), (0.3, True)])
def test_tokens_are_set_against_tasks_only_where_they_disagree(plain_change, said):
    assert ("on short prompts" in sentences(published(700), plain_change=plain_change)[0]) == said


def test_drafting_is_not_blamed_where_both_caches_thrash():
    def thrashing(per_hour, kv, preemptions, **more):
        return published(per_hour, none=0.85, kv=kv, counters={"vllm:num_preemptions_total": preemptions}, **more)

    candidate, baseline = thrashing(300, 19_727, 379, args=MTP), thrashing(400, 36_253, 27)
    assert "drafting" not in " ".join(sentences(candidate, baseline=baseline))
    assert "preempts 379 requests, against 90" in sentences(candidate, thrashing(350, 19_521, 90), baseline)[2]


def test_speculation_gets_no_credit_for_a_larger_cache():
    first, second = sentences(published(900, args=MTP, kv=39_042), baseline=CONTROL)
    assert first.startswith("Faster: MTP 1")
    assert second == "Its KV cache is 100% larger: 0% of its steps compute their history again, against 16%."


def test_an_inconclusive_result_gives_its_range():
    (text,) = sentences(published(747), interval=(-0.04, 0.026))
    assert text == "No clear difference: MTP 1 solves 0.7% fewer tasks an hour than plain (−4% to +2.6%)."


@pytest.mark.parametrize(("change", "text"), [(-0.0004, "0%"), (0, "0%"), (-0.0005, "0%"), (-0.0006, "−0.1%")])
def test_nothing_has_no_sign(change, text):
    assert signed_percent(change) == text


def test_an_unfit_run_claims_nothing():
    (text,) = sentences(published(900, status="interrupted"), reverse_control=800, turning_acceptance=0.5)
    assert text.startswith("No verdict on MTP 1. The candidate was interrupted")


def test_changed_answers_override_a_win():
    text = sentences(published(900, args=MTP), answers="not_equivalent")
    assert text[0].startswith("Do not use MTP 1: it changes the answers")


def test_simulated_figures_are_marked(compare):
    errors = Calibration(status="data_sheet", rate_factors=(0.8, 1.1))
    said = compare(BASELINE, published(330, source="simulated", calibration=errors)).out
    assert "Slower (simulated)" in said and "new (simulated) 36,253" in said and "old 36,253" in said


def test_the_tables(compare):
    said = compare(BASELINE, CANDIDATE).out
    assert "Server KV tokens Solved/h Cached Full One short None J/solved old 36,253 752 41% 100% 0% 0% 1,813" in said
    assert "TTFT, first step TTFT, later steps TPOT Task time old 2.92 s (2.92 s)" in said
    assert 'What differs old new --speculative-config not set {"method":"mtp","num_speculative_tokens":1}' in said


def test_a_comparison_is_saved_as_a_page_and_as_markdown(compare, tmp_path):
    compare(BASELINE, CANDIDATE, "--html", "page.html", "--markdown", "page.md")
    for name in ("page.html", "page.md"):
        saved = (tmp_path / name).read_text()
        assert "Slower: new solves 56% fewer tasks an hour than old" in saved and "What differs" in saved
    assert "could overwrite a record" in compare(BASELINE, CANDIDATE, "--html", "new/run.json").err


@pytest.mark.parametrize(
    ("candidate", "status", "certain", "words"),
    [
        ({"wall_s": 2200}, 1, True, "Failed --max-loss 5%: new (−73%)."),
        ({"wall_s": 606}, 0, True, "Passed --max-loss 5%: new (−1.0%)."),
        ({"wall_s": 300}, 0, True, "Passed --max-loss 5%: new (+100%)."),
        ({"wall_s": 625}, 0, False, "Passed --max-loss 5%: new (−4%), but the runs are too short to tell"),
        ({"wall_s": 638}, 1, False, "Failed --max-loss 5%: new (−6%), but the runs are too short to tell"),
        ({"wall_s": 300, "agents": 8}, 1, False, "Failed --max-loss 5%: new, since these runs cannot tell"),
        ({"wall_s": 300, "lost": dict.fromkeys(range(50), "errored")}, 1, False, "cannot tell"),
    ],
)
def test_the_gate(compare, candidate, status, certain, words):
    runs = made_up_run(600), made_up_run(**candidate)
    ended = compare(*runs, "--max-loss", 0.05)
    assert ended.status == status and words in ended.out
    as_json = compare(*runs, "--max-loss", 0.05, "--json")
    assert (as_json.status, as_json.json["gate"]) == (
        status,
        {"max_loss": 0.05, "passed": not status, "certain": certain},
    )
    assert compare(*runs).status == 0


@pytest.mark.parametrize(("wall_s", "status"), [(61, 0), (200, 1)])
def test_the_gate_on_runs_too_short_for_any_interval(compare, wall_s, status):
    ended = compare(made_up_run(60, tasks=8), made_up_run(wall_s, tasks=8), "--max-loss", 0.05)
    assert ended.status == status and "too short to tell for certain" in ended.out


def test_a_baseline_that_only_kept_up_does_not_bound_the_loss(compare):
    paced = {"agents": 1, "arrival_gap_s": 600 / 192}
    assert compare(made_up_run(600, busy=0.2, **paced), made_up_run(800, **paced), "--max-loss", 0.5).status == 1


@pytest.mark.parametrize("share", ["5", "1", "-0.1", "nan"])
def test_a_limit_that_is_no_share_is_refused(compare, share):
    ended = compare(BASELINE, CANDIDATE, "--max-loss", share)
    assert ended.status == 2 and "0.05 for 5%" in ended.err


@pytest.mark.parametrize("option", ["--model", "--card", "--profile"])
def test_a_slip_in_a_name_is_refused_though_nothing_needs_it(compare, option):
    assert compare(BASELINE, CONTROL, option, "nan").status == 2


def test_recorded_runs_with_a_control_of_the_wrong_size(command):
    folders = [HOST / arm / "tools-4-agents" for arm in ("plain-104", "mtp1-59")]
    text, data = (command("compare", *folders, "--control", folders[0], *more) for more in ([], ["--json"]))
    said = " ".join(text.out.split())
    assert "Slower: mtp1-59 finishes 32% fewer tasks an hour than plain-104" in said
    assert "In simulation" in said and "of the loss comes" not in said and "does not match" in text.err
    assert (data.json["verdict"], data.json["memory_share"], data.json["control"]) == ("slower", None, None)
    assert [each["name"] for each in data.json["differences"]] == ["--num-gpu-blocks-override", "--speculative-config"]
