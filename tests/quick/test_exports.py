"""jobfit's own variables reach the decision, and the tag reaches the job, whatever the user has exported."""

import os

import pytest

from esub.lsf.adapter import ENV_VARS
from esub.lsf.syntax.parm import with_variables
from esub.pipeline import Pipeline
from esub.settings import VERSION, Settings
from esub.submit import answer
from jobcore.records import OPTED_OUT
from jobcore.site.model import Site
from support.deciding import ALICE, KEY, decide, knowing, policy_of


def slurmctld(mib=4000, **carried):
    """What the service answers to a job whose environment has only cli_filter's hint."""
    flags = "".join(f",JOBFIT_{name}={os.fsencode(value).hex()}" for name, value in carried.items())
    message = {"op": "slurm", "script": "#!/bin/sh\nsolve\n", "job.min_mem_per_node": str(mib)}
    pipeline = Pipeline(Settings(VERSION, Site(), policy_of("default")), KEY, lambda uid, signature: knowing(300))
    return answer(pipeline, ALICE, {**message, "env.SLURM_JOBFIT_HINT": f"{flags}:"})


def test_a_carried_opt_out_keeps_the_request_and_the_job_is_tagged():
    plain, spared = slurmctld(), slurmctld(OPT_OUT="1")
    assert (plain.reply["set.min_mem_per_node"], spared.result.record.barrier) == ("300", OPTED_OUT)
    assert ("set.min_mem_per_node" in spared.reply, "env.JOBFIT_TAG" in spared.reply) == (False, True)


def test_a_carried_signature_is_that_of_an_exported_one():
    name = "caf\udce9: a,b"
    exported = decide("sbatch --wrap other", environment={"JOBFIT_SIGNATURE": name}).decision
    assert slurmctld(SIGNATURE=name).result.record.signature == exported.signature


def test_a_job_does_not_hand_its_name_on_to_one_that_it_submits_with_nothing_exported():
    parent = slurmctld(SIGNATURE="flow")
    child = slurmctld(2000, SIGNATURE="flow", TAG=parent.reply["env.JOBFIT_TAG"])
    assert child.result.record.signature == slurmctld().result.record.signature != parent.result.record.signature


def test_a_rewritten_request_that_comes_again_keeps_its_tag():
    tag = slurmctld().reply["env.JOBFIT_TAG"]
    again = slurmctld(300, TAG=tag)
    assert (again.result.repeat, again.reply["env.JOBFIT_TAG"]) == (True, tag)


@pytest.mark.parametrize(
    "line",
    [
        "sbatch --mem=4000 --export=JOBFIT_OPT_OUT=1 --wrap solve",
        "sbatch --mem=4000 --export=ALL,A=b,JOBFIT_OPT_OUT=1 --wrap solve",
        "bsub -M 4000 -env 'all, JOBFIT_OPT_OUT=1' solve",
    ],
)
def test_an_opt_out_in_the_list_of_exports_counts(line):
    assert decide(line, knowledge=knowing(300)).decision.barrier == OPTED_OUT


def test_a_job_under_env_none_is_given_its_tag():
    result = decide("bsub -M 4000 -env none solve", environment={"JOBFIT_OPT_OUT": "1"})
    assert result.decision.barrier == OPTED_OUT
    assert result.edits[ENV_VARS] == f"JOBFIT_TAG={result.environment['JOBFIT_TAG']}"
    assert ENV_VARS not in decide("bsub -M 4000 -env all,A=b solve").edits


def test_a_job_under_a_login_shell_keeps_its_request_since_no_tag_can_reach_it():
    lines = [f"bsub -R rusage[mem=4000] {option} solve" for option in ("", "-L /bin/sh")]
    outcomes = [decide(line, knowledge=knowing(300)).decision.outcome for line in lines]
    assert [outcome.granted.reservation_mib for outcome in outcomes] == [300, 4000]


@pytest.mark.parametrize(
    ("listed", "changed"),
    [
        ("NONE", "JOBFIT_TAG=1.a,NOTE"),
        ("PATH, A='x,y',", "PATH, A='x,y',JOBFIT_TAG=1.a,NOTE"),
        ("PATH,JOBFIT_TAG", "PATH,JOBFIT_TAG=1.a,NOTE"),
        ("all, ~JOBFIT_TAG, ~HOME", "all, ~HOME"),
        ("all, ~HOME", "all, ~HOME"),
    ],
)
def test_the_list_of_env_keeps_what_the_user_gave(listed, changed):
    assert with_variables(listed, {"JOBFIT_TAG": "1.a", "NOTE": "a, b", "CLEARED": ""}) == changed
