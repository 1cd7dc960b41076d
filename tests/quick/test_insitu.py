"""`jobfit insitu`: its splits, its reasons for none, its requests and its spec file."""

import math
import os
import random
from dataclasses import replace

import pytest

from jobcache.shared_fs import spool
from jobcore.records import Ending
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.plan.insitu import search
from jobfit.plan.insitu.model import Nodes, Spec, Task
from jobfit.plan.insitu.search import Fitting
from support import insitu
from support.deciding import made_up_run
from support.rig import ROOT

EXAMPLE = (ROOT / "examples/insitu.yaml").read_text()
PLAN = ("period_s", "in_transit", "transit_nodes", "helper_cores")


def spec_text(nodes, simulation, *analyses):
    lines = [
        "nodes: {{count: {}, cores: {}, memory: {}GiB, transit_memory: {}GiB, bandwidth: {}GiB/s}}".format(*nodes),
        "simulation: {{work: {}s, memory: {}GiB}}".format(*simulation),
        "analyses:",
        *("  - {{name: a{}, work: {}s, memory: {}GiB, input: {}GiB}}".format(n, *a) for n, a in enumerate(analyses, 1)),
    ]
    return "\n".join(lines)


def edited(*changes):
    text = EXAMPLE
    for old, new in zip(changes[::2], changes[1::2]):
        assert old in text
        text = text.replace(old, new, 1)
    return text


@pytest.fixture
def plan(jobfit):
    return lambda text, *more, **how: jobfit.json("insitu", "--spec", jobfit.file("spec.yaml", text), *more, **how)


@pytest.fixture
def printed(jobfit):
    return lambda text, *more, **how: jobfit("insitu", "--spec", jobfit.file("spec.yaml", text), *more, **how)


def small_spec(draw):
    """Whole numbers make ties and exact fits common."""
    number = draw.choice([draw.randint, draw.uniform])
    nodes = Nodes(draw.randint(1, 7), draw.randint(1, 5), draw.randint(3, 9), draw.randint(3, 24), number(1, 8))
    tasks = [Task(f"a{n}", number(1, 12), draw.randint(1, 9), number(0, 4)) for n in range(draw.randint(1, 6))]
    return Spec(nodes, Task("simulation", number(1, 40), draw.randint(1, 12)), tuple(tasks), draw.random() < 0.2)


@pytest.mark.parametrize(
    ("text", "best"),
    [
        (EXAMPLE, (1.0, ["cluster"], 1, 2)),
        (edited("32GiB", "64GiB"), (0.9, [], 0, 3)),
        (edited("32GiB", "64GiB", "80GiB", "80GiB, pauses: true"), (0.875, [], 0, 0)),
        (edited("128GiB", "32GiB"), (None, None, None, None)),
        (spec_text((16, 4, 64, 64, 10), (100, 100), (1, 1, 1)), (pytest.approx(1.666667), ["a1"], 1, 0)),
        (
            spec_text(
                *((16, 16, 64, 512, 2), (400, 640)),
                *((40, 300, 20), (10, 260, 4), (25, 120, 30), (5, 60, 2), (60, 200, 8)),
            ),
            (6.046875, ["a1", "a2", "a4", "a5"], 4, 1),
        ),
    ],
    ids=["hybrid", "roomy nodes", "pausing", "no room", "whole cores", "five analyses"],
)
def test_the_known_results(plan, text, best):
    result = plan(text, status=int(best[0] is None))
    assert tuple(result[key] for key in PLAN) == best


def test_it_equals_exhaustive_search():
    draw, kinds = random.Random(1), set()
    for _ in range(300):
        spec = small_spec(draw)
        best_s, solution = insitu.best_period_s(spec), search.solve(spec)
        assert (solution is None) == (best_s == math.inf), spec
        split = solution and solution.split
        kinds.add(split and (bool(split.in_situ), bool(split.in_transit)))
        if split:
            by_hand_s = insitu.period_s(spec, split.in_transit, split.transit_nodes, split.helper_cores)
            assert solution.is_exact
            assert (split.period_s, by_hand_s) == pytest.approx((best_s, best_s), rel=1e-9), spec
    assert len(kinds) == 4


@pytest.mark.parametrize("kind", insitu.KINDS)
def test_on_hard_specs_it_is_exact_and_when_cut_short_its_bound_holds(kind):
    spec = insitu.made_up_spec(kind, 1, analyses=17, count=1000)
    best_s = insitu.best_of_every_set_s(spec)
    exact, rough = search.solve(spec), search.solve(spec, widths=[2])
    assert (exact.is_exact, exact.split.period_s) == (True, pytest.approx(best_s, rel=1e-9))
    assert rough.bound_s * (1 - 1e-9) <= best_s <= rough.split.period_s * (1 + 1e-9)


def test_a_bound_is_stated(printed, plan, monkeypatch):
    monkeypatch.setattr(search.solve, "__defaults__", ([1],))
    text = spec_text((40, 2, 7, 7, 100), (80, 28), *((20 + n, 6 * n + 3, 0) for n in range(1, 9)))
    result = plan(text)
    assert (result["exact"], result["bound_s"] < result["period_s"]) == (False, True)
    assert "another split could take up to" in printed(text).out


def test_no_analysis_goes_in_transit_for_nothing(plan):
    text = spec_text((4, 8, 32, 128, 100), (180, 60), (1, 100, 0), (1, 1, 0), (1, 1, 0), (30, 1, 0))
    result = plan(text)
    assert (result["helper_cores"], result["in_transit"]) == (0, ["a1", "a2", "a3", "a4"])
    result = plan(
        text.replace("100GiB/s", "1GiB/s").replace("30s, memory: 1GiB, input: 0", "3s, memory: 1GiB, input: 99")
    )
    assert (result["helper_cores"], result["in_transit"]) == (1, ["a1"])


def test_each_remedy_is_the_least_that_fits_and_none_is_left_out():
    draw, fields = random.Random(2), set()
    specs = [spec for spec in (small_spec(draw) for _ in range(120)) if not search.solve(spec)]
    for spec in specs:

        def fits(field, value, spec=spec):
            return insitu.fits(replace(spec, nodes=replace(spec.nodes, **{field: value})))

        remedies = {remedy.field: remedy.value for remedy in Fitting(spec).remedies()}
        fields.update(remedies)
        assert remedies
        for field, plenty in (("count", 40), ("cores", 4), ("memory_mib", 99), ("transit_mib", 99)):
            least = remedies.get(field)
            assert (fits(field, least) and not fits(field, least - 1)) if least else not fits(field, plenty), spec
    assert len(fields) == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (edited("128GiB", "32GiB"), "need 192 GiB of memory, there is 128 GiB on 4 nodes, and transit nodes of 32 GiB"),
        (edited("128GiB", "32GiB"), "fits is count: 6, or memory: 48 GiB, or transit_memory: 100 GiB\n"),
        (edited("80GiB", "200GiB"), "the simulation alone needs 200 GiB"),
        (edited("count: 4, cores: 8, memory: 32", "count: 1, cores: 1, memory: 200"), "no helper core"),
    ],
)
def test_the_limit_at_fault_is_named(printed, text, words):
    assert words in printed(text, status=1).err


def test_the_documented_output_is_what_it_prints(printed):
    assert printed(EXAMPLE).out in (ROOT / "docs/insitu.md").read_text()


def test_the_time_of_all_iterations_includes_filling_and_draining(plan):
    assert plan(EXAMPLE)["makespan_s"] == 1001
    assert plan(edited("32GiB", "64GiB", "80GiB", "80GiB, pauses: yes"))["makespan_s"] == 875


def test_with_nothing_in_transit_the_job_is_an_ordinary_one(plan):
    requests = plan(edited("32GiB", "64GiB"))["requests"]
    assert (
        " ".join(requests["slurm"]["command"]) == "sbatch --nodes=4 --ntasks-per-node=8 --mem=64G --exclusive ./job.sh"
    )
    assert requests["slurm"]["script"] == [
        "srun --exact --ntasks=12 --nodes=4 --ntasks-per-node=3 --mem=38229M ./in-situ &",
        "srun --exact --ntasks=20 --nodes=4 --ntasks-per-node=5 --mem=27307M ./simulation || exit",
        "wait",
    ]
    assert requests["lsf"]["command"][1:5] == [
        "-n",
        "32",
        "-R",
        "select[maxmem>=65536] rusage[mem=49152] span[ptile=8]",
    ]


def test_the_bsub_request_is_in_the_sites_unit_and_for_each_task_where_it_reserves_so(jobfit, plan):
    site = jobfit.file("site.yaml", "lsf: {unit: GB, reserve_per: task}")
    requests = plan(EXAMPLE, "--site", site, "--on", "LSF")["requests"]
    assert list(requests) == ["lsf"]
    assert requests["lsf"]["command"][4].endswith(" + 8*{select[maxmem>=128] rusage[mem=12.5] span[ptile=8]}")


def test_a_plot_takes_names_as_text(printed, tmp_path):
    printed(edited("slice", r"'$\bad{<b>$'"), "--plot", tmp_path / "split.svg")
    assert r"in situ: $\bad{&lt;b&gt;$" in (tmp_path / "split.svg").read_text().replace("\\$", "$")


def remember(jobfit, *usages, ending=Ending.COMPLETED, after=0):
    runs = [made_up_run(1, after + at, ending, uid=os.getuid()) for at in range(len(usages))]
    runs = [replace(run, usage=replace(run.usage, **usage)) for run, usage in zip(runs, usages)]
    spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, runs)


def test_a_signature_gives_the_median_work_and_the_most_memory(jobfit, plan, printed):
    remember(jobfit, *({"cpu_s": s, "demand_mib": mib, "read_chars": 500} for s, mib in ((50, 9), (60, 12), (900, 10))))
    remember(jobfit, {"cpu_s": 1, "demand_mib": 5000}, ending=Ending.FAILED, after=10)
    text = edited("work: 6s, memory: 12GiB, input: 2GiB", "signature: ABAB, measured_iterations: 10")
    result = plan(text.replace("work: 18s", "signature: abab"))
    figures = [[task[key] for key in ("work_s", "memory_mib", "input_bytes")] for task in result["analyses"]]
    assert figures[0] == [6, 12, 50]
    assert (result["simulation"]["work_s"], result["simulation"]["memory_mib"]) == (60, 80 * 1024)
    assert f"slice: work, memory, input from 3 runs of {'ab' * 8}, each 10 iterations" in printed(text).out


def test_a_signature_that_does_not_tell_is_refused_with_its_line(jobfit, printed):
    text = edited("work: 18s, memory: 80GiB", "signature: abab")
    assert "spec.yaml:3: simulation: signature: nothing is known of signature abab" in printed(text, status=2).err
    remember(jobfit, {}, ending=Ending.FAILED)
    assert "ended well and was measured whole" in printed(text, status=2).err
    remember(jobfit, {"cpu_s": None}, after=10)
    assert 'its runs do not tell "work"' in printed(text, status=2).err
    remember(jobfit, {"cpu_s": 5}, ending=Ending.CEILING, after=20)
    assert "has since been killed for memory" in printed(text, status=2).err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (EXAMPLE, "", '"nodes" is missing'),
        ("cores", "cpus", ':2: nodes: unknown key "cpus"'),
        ("count: 4", "count: 2000000", "more than 1,000,000"),
        ("count: 4", "count: 0", "not a whole number above 0"),
        ("32GiB", "32", "has no unit"),
        ("32GiB", "9999PiB", "check the unit"),
        ("2GiB/s", "100Gb/s", "may be in bits"),
        ("2GiB/s", "100 Gbit/s", "may be in bits"),
        ("2GiB/s", "2GiB", "not a bandwidth"),
        ("2GiB/s", "0GiB/s", "more than 0"),
        ("18s", "-18s", "not a duration"),
        ("18s", "0s", "more than 0"),
        ("18s", "18s, measured_iterations: 5", "name one"),
        (", input: 2GiB", "", ':5: analyses: "input" is missing'),
        ("name: cluster", "name: slice", 'two are named "slice"'),
        ("name: slice", 'name: "a\\e[2J"', "on one line"),
        ("analyses:", "analyses:" + "\n  - {}" * 39, "41 are more than 40"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_spec_is_refused_with_the_cause(printed, old, new, words):
    assert words in printed(edited(old, new), status=2).err


def test_a_spec_saved_on_windows_or_spelled_otherwise_gives_the_same(plan):
    text = edited("32GiB", "32768 MB", "18s", "0.3 min", "2GiB/s", "2 gib/sec", "12GiB", "12G")
    assert plan("\ufeff" + text.replace("\n", "\r\n")) == plan(EXAMPLE)
