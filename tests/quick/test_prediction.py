"""R_predict's margin, ageing and input sizes, and what the policy makes of its verdicts."""

import random
import time
from dataclasses import replace

import pytest

from jobcache.learning.r_predict import ANY_SERVER_TYPE, HIGH_RISK, HIGH_WASTE, Knowledge
from jobcache.learning.samples import WINDOW
from jobcore.records import Ending
from jobcore.site.model import Queue, ServerType, Site
from jobfit.client.hook_emulation import read_submission, submit
from support.deciding import counter_for, decide, estimate, made_up_run

DAY = 86400
RAISING = "rules: [{name: learned, reservation: predicted, raise_risky: 2x}]"


def runs_of(*demands, start=0, step=1, **more):
    return [made_up_run(demand, start + step * at, **more) for at, demand in enumerate(demands, 1)]


def learned(runs):
    return Knowledge("any", estimates=(estimate("default", runs),))


def granted(line, runs, policy="default", **more):
    return decide(line, policy, knowledge=learned(runs), **more).decision.outcome.granted.reservation_mib


def predicted(runs):
    return estimate("default", runs).predict_mib


def test_the_margin_shrinks_with_runs_and_grows_with_their_spread():
    steady = [predicted(runs_of(*[1000] * count)) for count in (3, 10, 100)]
    assert steady == sorted(set(steady), reverse=True)
    assert predicted(runs_of(*[600, 700, 1000] * 3)) > predicted(runs_of(*[990, 995, 1000] * 3)) > steady[-1] > 1000


def test_a_rare_peak_is_remembered_and_a_lasting_fall_is_not():
    assert predicted(runs_of(*[100] * 10, 900, *[100] * 60)) > 900
    assert predicted(runs_of(*[900] * 10, *[100] * (WINDOW - 1))) > 900
    assert predicted(runs_of(*[900] * 10, *[100] * WINDOW)) < 200


def test_old_runs_drop_out_once_there_are_newer_ones():
    old = runs_of(900, 900, 900)
    assert predicted([*old, *runs_of(100, 100, start=200 * DAY)]) > 900
    assert predicted([*old, *runs_of(*[100] * 5, start=200 * DAY)]) < 200
    assert predicted(runs_of(100, 100, 100, step=200 * DAY)) < 200


def test_a_value_grows_more_careful_while_no_run_confirms_it():
    values = [
        granted("bsub -M 4000 ./a", runs_of(500, 500, 500, start=time.time() - d * DAY)) for d in (1, 29, 200, 900)
    ]
    assert values[0] == values[1] < values[2] < values[3] == 2 * values[0]


def test_imported_peaks_get_a_wider_margin():
    runs = runs_of(1000, 1000, 1000)
    assert estimate(ANY_SERVER_TYPE, runs).predict_mib > 1.1 * predicted(runs)


@pytest.fixture
def sized(tmp_path):
    def grant(input_mib, runs):
        with open(tmp_path / "in.dat", "wb") as file, open(tmp_path / "out.dat", "wb") as output:
            file.truncate(input_mib << 20)
            output.truncate(1 << 33)
        return granted(["bsub", "-R", "rusage[mem=4000]", f"cd {tmp_path} && ./solve in.dat -o out.dat"], runs)

    return grant


def test_demand_that_follows_the_input_is_predicted_from_it(sized):
    seeded = random.Random(1)
    runs = [made_up_run((100 + 2 * mib) * seeded.uniform(0.97, 1.03), mib, input_mib=mib) for mib in range(50, 550, 50)]
    for mib in (100, 300, 500, 900):
        assert 100 + 2 * mib < sized(mib, runs) < 1.5 * (100 + 2 * mib)
    assert sized(1, runs) == sized(50, runs)
    assert sized(1001, runs) == 4000


def test_a_toy_run_does_not_size_the_full_one(sized):
    toys = runs_of(100, 100, 100, input_mib=100)
    assert sized(1, toys) == sized(100, toys) < sized(150, toys) < sized(5000, toys) == 4000


def test_signatures_are_labelled():
    def verdict(runs):
        return estimate("default", runs).verdict

    assert [verdict(runs_of(*[mib] * 3)) for mib in (100, 2500, 3900)] == [HIGH_WASTE, None, HIGH_RISK]
    assert verdict([made_up_run(4000, 1, Ending.CEILING)]) == HIGH_RISK


def test_only_the_policy_raises_a_risky_job_and_only_so_far():
    line, risky = "sbatch --mem=4000 -p q --wrap ./a", runs_of(4400, 4500, 4600)
    assert granted(line, risky) == 4000
    assert granted(line, risky, RAISING) == predicted(risky)
    assert granted(line, runs_of(20_000, 20_000, 20_000), RAISING) == 8000
    assert granted(line, [made_up_run(4000, 1, Ending.CEILING)], RAISING) == 6000
    assert granted(line, risky, RAISING.replace("2x", "2x, max: {memory: 4500MiB}")) == 4500
    assert granted(line, risky, RAISING, site=Site(queues=(Queue("q", None, 4200),))) == 4200
    assert granted(line, risky, RAISING, site=Site(server_types=(ServerType("default", memory_mib=4100),))) == 4100
    assert granted(line, runs_of(3000, 3000, 3000), RAISING) <= 4000


def test_a_share_of_jobs_is_held_back_with_what_it_would_have_got():
    random.seed(1)
    counter = counter_for("rules: [{reservation: predicted, control: 25%}]", knowledge=learned(runs_of(100, 100, 100)))
    submission = read_submission(["bsub", "-R", "rusage[mem=4000]", "./a"], Site(), {}, str)
    decisions = [submit(submission, counter, dry=False).decision for _ in range(200)]
    held = [decision for decision in decisions if decision.control]
    assert 30 < len(held) < 70
    assert {(d.outcome.granted.reservation_mib, d.shadow.granted.reservation_mib < 200) for d in held} == {(4000, True)}
    assert [decision.context.resizable for decision in decisions] == [not decision.control for decision in decisions]
    assert not any(submit(submission, counter, dry=True).decision.control for _ in range(30))


def test_a_kill_counts_against_the_line_too():
    runs = [made_up_run(2 * mib, mib, input_mib=mib) for mib in range(100, 700, 100)]
    killed = replace(made_up_run(1500, 1, Ending.CEILING), input_mib=300)
    assert estimate("default", [killed, *runs]).fit.at(300) > 1500
