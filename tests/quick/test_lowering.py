"""Which Slurm jobs are lowered and how far, by what Slurm says of itself."""

import time
from dataclasses import replace

import pytest

from esub.slurm.checkup import compare_slurm
from esub.slurm.cluster import parse_config
from jobcore.records import Ending, SchedulerLimits, Usage
from jobcore.schedulers import slurm_admin_comment
from jobcore.site.model import ServerType, Site, SlurmSite
from jobcore.tag import Keeping, OwnMemory, Tag
from support.deciding import KEY, counter_for, decide, estimate, knowing, made_up_run

STOCK = {
    "SLURM_VERSION": "24.11.5",
    "SlurmUser": "slurm(64030)",
    "TaskPlugin": "task/cgroup",
    "TaskProlog": "/etc/slurm/jobfit-task-prolog",
    "ConstrainRAMSpace": "yes",
    "ConstrainSwapSpace": "yes",
    "AllowedRAMSpace": "100.0%",
    "DefMemPerCPU": "2000",
}
PARTITIONS = "PartitionName=main Default=YES DefMemPerNode=UNLIMITED\nPartitionName=gpu JobDefaults=DefMemPerGPU=5000\n"


def shown(**changes):
    return "".join(f"{name:24}= {value}\n" for name, value in {**STOCK, **changes}.items())


def site_with(**changes):
    return Site(slurm=SlurmSite(config=parse_config(shown(**changes), PARTITIONS)))


def result_of(options, command="solve", site=None, policy="default", **estimate):
    knowledge = knowing(100, **estimate)
    return decide(["sbatch", *options.split(), "--wrap", command], policy, site or site_with(), knowledge)


def own_memory_of(result):
    own = Tag.open(result.environment["JOBFIT_TAG"], KEY, 1000).controls.own_memory
    assert own == slurm_admin_comment.own_memory(result.edits["admin_comment"])
    return own


@pytest.mark.parametrize(
    ("options", "field", "value", "own"),
    [
        ("--mem=4000", "min_mem_per_node", "100", OwnMemory(4000)),
        ("", "min_mem_per_cpu", "100", OwnMemory(2000, "cpus")),
        ("-c 4 --mem-per-cpu=1000", "min_mem_per_cpu", "25", OwnMemory(1000, "cpus")),
        ("-n 2 --mem=4000", "min_mem_per_node", "100", OwnMemory(4000)),
        ("--gpus=2 --mem=4000", "min_mem_per_node", "100", OwnMemory(4000)),
        ("-p gpu --gpus=2", "mem_per_tres", "gres/gpu:50", OwnMemory(5000, "gpus")),
        ("-N 2 --mem=4000", "min_mem_per_node", "50", OwnMemory(4000)),
    ],
)
def test_the_jobs_that_people_submit_are_lowered_and_carry_what_they_may_use(options, field, value, own):
    result = result_of(options)
    assert (result.edits[field].replace("gres:", "gres/"), own_memory_of(result)) == (value, own)
    assert result.environment["JOBFIT_RESTORE"] == "now"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"scheduler_limits": SchedulerLimits.FIXED}, "cannot raise"),
        ({"site": site_with(JobAcctGatherParams="OverMemoryKill")}, "OverMemoryKill"),
        ({"site": site_with(VSizeFactor="110 percent")}, "VSizeFactor"),
        ({"site": site_with(TaskProlog="(null)")}, "TaskProlog"),
        ({"site": site_with(TaskProlog="(null)", ConstrainRAMSpace="no", ConstrainSwapSpace="no")}, "TaskProlog"),
        ({"failed_on_less": True, "withheld": "a run that was given less failed"}, "given less failed"),
    ],
)
def test_a_job_whose_ceiling_could_not_be_kept_is_not_lowered(given, reason):
    outcome = result_of("--mem=4000", **given).decision.outcome
    assert outcome.changes == ()
    assert reason in outcome.notes[0]


def test_a_job_that_may_land_where_no_sidecar_has_measured_it_is_not_lowered():
    site = replace(site_with(), server_types=(ServerType("default", ("a*",)), ServerType("bare", ("b*",))))
    outcome = result_of("--mem=4000", site=site).decision.outcome
    assert (outcome.changes, "on bare" in outcome.notes[0]) == ((), True)


@pytest.mark.parametrize(
    ("settings", "own"),
    [
        ({}, OwnMemory(4000)),
        ({"AllowedRAMSpace": "1000.0%"}, OwnMemory(4000, keeping=Keeping.EXACT)),
        ({"AllowedRAMSpace": "110.0%"}, OwnMemory(4000, limit_pct=110)),
    ],
)
@pytest.mark.parametrize("command", ["prepare; srun solve", "mpirun -np 2 solve"])
def test_a_job_with_steps_is_lowered_whatever_allowed_ram_space_is(settings, own, command):
    result = result_of("--mem=4000", command, site_with(**settings))
    assert (result.decision.outcome.granted.reservation_mib, own_memory_of(result)) == (100, own)


def test_in_shadow_mode_a_job_carries_nothing_to_act_on():
    result = result_of("--mem=4000", policy="observe")
    assert (own_memory_of(result), list(result.edits)) == (None, ["admin_comment"])


def test_doctor_names_a_setting_that_can_be_set_back_and_those_that_lower_none():
    def said(**changes):
        return " ".join(f"{each.level}: {each.text} {each.remedy}" for each in compare_slurm(Site(), shown(**changes)))

    assert "AllowedRAMSpace" not in said() + said(AllowedRAMSpace="110.0%")
    assert "you can set AllowedRAMSpace back to 100" in said(AllowedRAMSpace="1000.0%")
    assert "problem: no job is lowered, since JobAcctGatherParams=OverMemoryKill" in said(
        JobAcctGatherParams="OverMemoryKill"
    )


def test_doctor_reads_a_list_of_epilogs_and_sees_a_job_submit_without_jobfits_lines(tmp_path):
    (tmp_path / "epilog").write_text("#!/bin/sh\n/etc/slurm/jobfit-epilog-slurmctld\n")
    (tmp_path / "job_submit.lua").write_text("-- jobfit comes later\nfunction slurm_job_submit() end\n")
    settings = {"EpilogSlurmctld[0]": "/bin/true", "EpilogSlurmctld[1]": tmp_path / "epilog", "JobSubmitPlugins": "lua"}
    texts = " ".join(f.text for f in compare_slurm(Site(), shown(SLURM_CONF=tmp_path / "slurm.conf", **settings)))
    assert ("EpilogSlurmctld" in texts, "job_submit.lua lacks jobfit's lines" in texts) == (False, True)


def reply_to(policy="default", script="solve", **fields):
    message = {"op": "slurm", "script": f"#!/bin/sh\n{script}", "job.min_mem_per_node": "4000", "env.JOBFIT_HINT": ":"}
    return counter_for(policy, site_with(), knowing(100))({**message, **fields})


def test_a_json_admin_comment_stays_json():
    comment = reply_to(**{"job.admin_comment": '{"site": [1, "a b"]}'})["set.admin_comment"]
    assert comment.startswith('{"site": [1, "a b"], "jobfit-memory": ')
    assert (len(slurm_admin_comment.decision_id(comment)), slurm_admin_comment.own_memory(comment)) == (
        16,
        OwnMemory(4000),
    )


def test_changed_cpus_reach_the_variable_that_sbatch_has_already_set():
    fields = {"job.cpus_per_task": "8", "job.tres_per_task": "cpu=8", "env.SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}
    reply = reply_to("rules: [{max: {cpus: 2}, over_max: clamp}]", **fields)
    assert (reply["set.cpus_per_task"], reply["env.SLURM_TRES_PER_TASK"]) == ("2", "cpu=2,gres/gpu=1")


@pytest.mark.parametrize(
    ("fields", "policy", "consents"),
    [
        ({"env.JOBFIT_HINT": ",append:"}, "default", False),
        ({"env.JOBFIT_HINT": ",append:", "job.requeue": "1"}, "default", True),
        ({"job.requeue": "1"}, "default", False),
        ({"env.JOBFIT_HINT": ",append:"}, "rules: [{reservation: optimal, requeue: true}]", True),
        ({"env.JOBFIT_HINT": ",append:", "job.requeue": "0"}, "rules: [{reservation: optimal, requeue: true}]", False),
    ],
)
def test_a_requeue_needs_somebodys_word_and_an_output_that_is_kept(fields, policy, consents):
    assert ('"may_requeue":true' in reply_to(policy, **fields)["record"]) == consents


@pytest.mark.parametrize("ending", [Ending.FAILED, Ending.SIGNALLED, Ending.WALLTIME, Ending.SCHEDULER_LIMIT])
def test_after_a_run_that_was_held_ends_badly_the_next_gets_its_own_request(ending):
    now = time.time()
    good = [made_up_run(50, now + n) for n in range(3)]
    failed = made_up_run(40, now + 4, ending, granted_mib=100)
    failed = replace(failed, usage=replace(failed.usage, frozen_s=5, held_s=5))
    assert estimate("default", good).withheld is None
    assert estimate("default", [*good, failed]).withheld
    assert estimate("default", [*good, failed, made_up_run(50, now + 5, granted_mib=100)]).withheld
    later = [made_up_run(50, now + 5 + n) for n in range(3)]
    assert estimate("default", [*good, failed, *later]).withheld is None


def test_a_reservation_covers_the_files_that_the_job_maps():
    usage = Usage(exit_code=0, elapsed_s=1, demand_mib=4, mapped_mib=100)
    assert estimate("default", [made_up_run(4, time.time() + n, usage=usage) for n in range(3)]).predict_mib > 104


def test_explain_reads_mem_update():
    assert result_of("--mem=4000 --mem-update=10@5").decision.requested.reservation_mib == 4000
