"""The submit filters of 20 sites, each restated as a policy with examples, and the policies that jobfit ships."""

import pytest

from esub.pipeline import Pipeline
from esub.policy.loader import load_policy
from esub.settings import VERSION, Settings
from jobcore.site.model import Site
from jobfit.admin.lint import contradictions, examples
from support.deciding import decide, knowing
from support.rig import ROOT
from support.updates import scontrol_update

FILTERS = ROOT / "tests/cases/filters"


def text_of(name):
    return (FILTERS / f"{name}.yaml").read_text()


@pytest.mark.parametrize(
    "path", [*sorted(FILTERS.glob("*.yaml")), *sorted(ROOT.glob("policies/*.yaml"))], ids=lambda p: p.stem
)
def test_a_policy_is_clean_and_its_examples_hold(path, monkeypatch):
    monkeypatch.chdir(FILTERS)
    policy = load_policy(path)
    pipeline = Pipeline(Settings(VERSION, Site(), policy))
    assert policy.examples
    assert [miss for example in policy.examples for miss in examples.misses(pipeline, example)] == []
    assert [
        *contradictions.dead_rules(policy),
        *contradictions.routing_loops(policy),
        *(v for r in policy.rules for v in contradictions.of_rule(r)),
    ] == []


@pytest.mark.parametrize(
    ("name", "job", "change", "said"),
    [
        ("02-niflheim", {"partition": "xeon40"}, {"partition": "a100"}, "Ask for a GPU."),
        (
            "04-nebraska",
            {"partition": "teaching", "account": "course"},
            {"partition": "batch"},
            "gives this job queue teaching",
        ),
        ("05-greene", {"time_limit": "60"}, {"time_limit": "30"}, "Only an admin"),
        ("12-ratio-by-card", {"tres_per_node": "gres/gpu:a40:1", "min_cpus": "8"}, {"min_cpus": "4"}, None),
        ("12-ratio-by-card", {"tres_per_node": "gres/gpu:a40:1", "min_cpus": "8"}, {"min_cpus": "9"}, "8 CPUs"),
        ("15-rackslab", {"account": "ocean"}, {"account": ""}, "whose quota"),
        ("17-stability", {"account": "audio", "qos": "idle"}, {"qos": "normal"}, "gives this job qos idle"),
        ("18-gpu-qos", {"qos": "normal"}, {"qos": "gpu"}, "meant for jobs that use a GPU"),
    ],
)
def test_the_filters_that_check_updates_do(name, job, change, said):
    notice = scontrol_update(text_of(name), job, change).get("notice")
    assert said in notice if said else notice is None


def test_a_job_that_names_no_memory_gets_it_from_the_sites_runs_and_is_told():
    result = decide("bsub solve", text_of("22-lsfmonitor"), knowledge=knowing(700))
    assert (result.edits["LSB_SUB_RES_REQ"], "from earlier runs" in result.notice) == ("rusage[mem=700]", True)


def test_the_variables_of_a_filter_reach_the_job():
    assert decide("bsub solve", text_of("24-cast")).environment["BBPATH"].startswith("/mnt/bb_")
    line = "sbatch -A vision -G 1 -C profiling --wrap x"
    assert decide(line, text_of("11-nvidia")).environment["GPU_COUNTERS"] == "on"
