"""`replay` tells whom a rule would have refused, moved or warned, and leaves out a rule that its log cannot judge."""

import json
from dataclasses import replace

from esub.settings import VERSION, Settings
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.cost import DEFAULT_NODE
from jobcore.site.model import Site
from jobfit.logs import stored
from jobfit.plan.replay.engine import Replay
from jobfit.plan.replay.rows import Rows
from jobfit.plan.replay.table import JobTable
from support.deciding import decide, made_up_run, policy_of

POLICY = """
rules:
  - {name: learned, reservation: predicted}
  - {name: no-idle-gpus, mode: shadow, match: {queue: gpu, gpus: absent}, reject: Ask for a GPU.}
  - {name: cards, match: {gpu_type: a100}, max: {gpus: 2}}
  - {name: leave, match: {queue: big, granted: {memory: {max: 8GiB}}}, set: {queue: small}}
  - {name: small, match: {queue: small}, max: {memory: 64GiB}}
  - {name: accounts, match: {project: absent}, warn: Name an account.}
  - {name: typed, match: {given: memory}, reject: Name no memory.}
"""
HEADER = "JobID|User|Account|Partition|JobName|State|Start|Elapsed|NCPUS|ReqMem|MaxRSS|ReqTRES"
JOBS = [
    *["ann|a|gpu|idle|COMPLETED|4G|cpu=1"] * 2,
    "ben|a|gpu|idle|FAILED|4G|cpu=1",
    "ben|a|gpu|train|COMPLETED|4G|cpu=1,gres/gpu=2,gres/gpu:a100=2",
    "ben|a|gpu|train|COMPLETED|4G|gres/gpu:a100=4",
    *["cat||big|sort|COMPLETED|60G|cpu=1"] * 5,
    *["dan|a|big|sort|COMPLETED|70G|cpu=1"] * 5,
]


def replay(jobfit, tmp_path, columns, *options):
    rows = [HEADER.split("|")]
    for number, text in enumerate(JOBS):
        *head, memory, tres = text.split("|")
        rows.append(
            [str(number + 1), *head, f"2026-01-{number + 1:02}T10:00:00", "01:00:00", "1", memory, "1000M", tres]
        )
    (tmp_path / "jobs").write_text("".join("|".join(row[:columns]) + "\n" for row in rows))
    (tmp_path / "new.yaml").write_text(POLICY)
    return jobfit("--policy", "new.yaml", "replay", *options, "jobs")


def effects(listed):
    return {(e["rule"], e["effect"]): {each["user"]: each["jobs"] for each in e["by_user"]} for e in listed}


def test_each_rule_is_listed_with_its_users(jobfit, tmp_path):
    shown = json.loads(replay(jobfit, tmp_path, 12, "--json", "--resize-pending").out)
    assert effects(shown["effects"]) == {
        ("no-idle-gpus", "refused"): {"ann": 2, "ben": 1},
        ("cards", "refused"): {"ben": 1},
        ("leave", "set queue to small"): {"cat": 2},  # after three runs, and dan's ceiling does not fit
        ("accounts", "warned"): {"cat": 5},
    }
    assert shown["unjudged"] == [{"rule": "typed", "key": "given", "jobs": len(JOBS)}]
    assert "ann (2), ben (1)" in replay(jobfit, tmp_path, 12).out


def test_a_log_with_no_gpus_refuses_nobody_for_having_none(jobfit, tmp_path):
    done = replay(jobfit, tmp_path, 11, "--json")
    assert "refused" not in {each["effect"] for each in json.loads(done.out)["effects"]}
    assert 'rule "no-idle-gpus" is left out for 15 jobs, whose `gpus` is not recorded' in done.err


def test_the_store_gives_a_job_as_it_was_typed_and_an_older_record_only_what_it_has():
    def replayed(record):
        policy = "rules: [{name: r, match: {queue: absent, given: memory, gpus: absent}, reject: Never.}]"
        table = JobTable(Rows(Settings(VERSION, Site(), policy_of(policy)), lambda _: DEFAULT_NODE))
        table.add(*stored.past_job(JobHistory(made_up_run(100, 1000), record)), named=True)
        return Replay(table, resize_pending=False).run(None, 10, lambda count: None).effects

    record = decide("sbatch --mem=1G --wrap x", "rules: [{set: {queue: moved}}]").decision
    assert [each["effect"] for each in replayed(record).to_json(1)] == ["refused"]
    older = replayed(replace(record, given=None))
    assert (older.to_json(1), list(older.unjudged.values())) == ([], [1])


def test_an_unlimited_job_is_above_any_cap_on_time(jobfit):
    rows = "".join(f"{n}|ann|COMPLETED|01:00|1G|5M|{limit}\n" for n, limit in enumerate(["UNLIMITED", "01:00:00"], 1))
    log = jobfit.file("jobs", f"JobID|User|State|Elapsed|ReqMem|MaxRSS|Timelimit\n{rows}")
    policy = jobfit.file("new.yaml", "rules: [{name: long, max: {walltime: 2d}}]")
    assert effects(json.loads(jobfit("--policy", policy, "replay", "--json", log).out)["effects"]) == {
        ("long", "refused"): {"ann": 1}
    }
