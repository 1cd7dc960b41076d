"""The rules that match on ranges, place a job, refuse it or warn its user."""

import json

import pytest

from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.site.bounds import HostKind
from jobcore.site.cluster import Cluster, DefaultMemory, KnownQueue, SlurmConfig
from jobcore.site.model import Queue, ServerType, Site, SlurmSite
from jobfit.output.views import decision_json, decision_text
from support.deciding import counter_for, decide, knowing
from support.rig import ROOT, Rig


def outcome(line, policy, **more):
    return decide(
        line if line.startswith(("bsub", "srun")) else f"sbatch {line} --wrap solve", policy, **more
    ).decision.outcome


def placement(line, policy, **more):
    return decision_json(decide(line, policy, **more).decision)["placement"]


@pytest.mark.parametrize(
    ("match", "matching", "other"),
    [
        ("cpus: {min: 4, max: 8}", ["-c 4", "-n 2 -c 4", "bsub -n 8 x", "bsub -n 2,6 x"], ["-c 3", "-c 9", ""]),
        ("cpus: absent", ["", "bsub x"], ["-c 1", "-n 1", "bsub -n 1 x", "-G 1 --cpus-per-gpu=1"]),
        ("memory: {min: 4GiB}", ["--mem=4G", "-c 4 --mem-per-cpu=1G", "--mem=0", "bsub -M 4096 x"], ["--mem=4095", ""]),
        ("memory: {max: 4GiB}", ["--mem=4G", "-n 8 --mem=4G"], ["-N 2 --mem=4G", "--mem=0", "", "bsub x"]),
        ("memory: absent", ["", "bsub x"], ["--mem=0", "--mem-per-cpu=1", "bsub -M 5 x"]),
        ("walltime: [absent, {max: 1h}]", ["", "-t 60", "bsub -W 1:00 x"], ["-t 61", "-t UNLIMITED"]),
        ("hosts: {min: 2}", ["-N 2", "-N 2-4", "bsub -n 8 -R span[ptile=4] x"], ["-N 1-4", "-n 8", ""]),
        ("hosts: absent", ["", "-n 8", "bsub -n 8 x"], ["-N 1", "bsub -R span[hosts=1] x"]),
        ("gpus: {min: 1}", ["-G 1", "-n 8 --gres=gpu:1", "bsub -gpu - x"], ["", "--gres=gpu:0"]),
        ("gpus: {max: 2}", ["-G 2"], ["-G 3", ""]),
        ("gpus: 0", ["", "bsub x"], ["-G 1"]),
        ("gpu_type: a*", ["--gres=gpu:a100:1", "bsub -gpu gmodel=a40 x"], ["--gres=gpu:v100:1", "-G 1"]),
        ("qos: [high, absent]", ["-q high", "-q HIGH", "", "bsub x"], ["-q low"]),
        ("project: chips", ["-A Chips", "bsub -P chips x"], ["bsub -P Chips x"]),
        ("project: absent", ["", "bsub x"], ["-A a", "bsub -P a x"]),
        ("app: fluent", ["bsub -app fluent x"], ["bsub x", ""]),
        ("constraint: avx2", ["-C avx2", "-C 'ib&avx2'", "bsub -R 'select[mem>5 && avx2]' x"], ["-C avx", ""]),
        ("constraint: absent", ["", "bsub -R 'select[mem>5] rusage[mem=5]' x"], ["-C 'a|b'", "bsub -R avx2 x"]),
        ("licences: vcs", ["-L vcs:2", "bsub -R rusage[mem=1:vcs=1] x"], ["-L other", "bsub -R rusage[mem=1] x"]),
        ("workdir: /data/*", ["-D /data", "-D /data/a/b", "bsub -cwd /data/a x"], ["-D /database"]),
        ("exclusive: true", ["--exclusive", "bsub -x x"], ["", "--exclusive=user"]),
        ("exclusive: absent", ["", "bsub x"], ["--exclusive"]),
        ("update: false, given: [tasks, host_list]", ["-n 1", "-w n1", "bsub -m n1 x"], ["-c 2", "-N 2"]),
    ],
)
def test_match_and_unless_see_the_same_jobs(match, matching, other):
    policy = f"rules: [{{match: {{{match}}}, warn: met}}, {{unless: {{{match}}}, warn: unmet}}]"
    said = {line: [text for _, text in outcome(line, policy).warnings] for line in (*matching, *other)}
    assert said == {**{line: ["met"] for line in matching}, **{line: ["unmet"] for line in other}}


def test_unless_needs_all_of_its_keys():
    policy = "rules: [{unless: {group: eda, queue: debug}, reject: Closed.}]"
    assert [bool(outcome(line, policy).rejected) for line in ("-p debug", "-p main")] == [False, True]


def test_a_job_that_names_no_queue_is_absent_from_it_and_gets_the_rules_of_the_default():
    policy = "rules: [{match: {queue: absent}, warn: none}, {match: {queue: main}, warn: main}]"
    sites = Site(default_queue="main"), Site(clusters=(Cluster("lsf", (KnownQueue("main", default=True),)),))
    for site in sites:
        assert [text for _, text in outcome("bsub x", policy, site=site).warnings] == ["none", "main"]
    assert [text for _, text in outcome("bsub -q main x", policy, site=sites[0]).warnings] == ["main"]


CHAIN = """
rules:
  - {name: b-limit, match: {queue: b}, max: {cpus: 2}}
  - {name: a-limit, match: {queue: a}, reject: Closed.}
  - {name: first, match: {queue: a}, set: {queue: b}, warn: Moved.}
  - {name: second, match: {queue: b}, set: {queue: c}}
"""


@pytest.mark.parametrize("form", ["sbatch -p a -c {} --wrap x", "bsub -q a -n {} x"])
def test_set_is_applied_first_and_once_and_the_rules_of_the_new_place_hold(form):
    result = decide(form.format(2), CHAIN)
    assert decision_json(result.decision)["placement"]["queue"] == "b"
    assert "b" in (result.edits.get("partition"), result.edits.get("LSB_SUB_QUEUE"))
    assert result.notice.splitlines()[0] == "jobfit: Moved."
    assert 'queue a -> b, by rule "first"' in decision_text(result.decision)
    assert 'rule "b-limit"' in decide(form.format(3), CHAIN).decision.outcome.rejected


@pytest.mark.parametrize(
    ("line", "wish", "field", "written"),
    [
        ("", "queue: [a, b]", "partition", "a,b"),
        ("bsub x", "queue: [a, b]", "LSB_SUB_QUEUE", "a b"),
        ("-C ib", "constraint: [avx2, ib]", "features", "ib&avx2"),
        ("-C 'a|b'", "constraint: c", "features", "(a|b)&c"),
        ("-C '[a*1&b*2]'", "constraint: c", "features", "[a*1&b*2]&c"),
        ("bsub x", "constraint: c", "LSB_SUB_RES_REQ", "select[c]"),
        (
            "bsub -R 'select[a || b] order[mem]' x",
            "constraint: c",
            "LSB_SUB_RES_REQ",
            "select[(a || b) && c] order[mem]",
        ),
        ("bsub -R 'linux rusage[mem=5]' x", "constraint: c", "LSB_SUB_RES_REQ", "linux && c rusage[mem=5]"),
        ("-L a:2,b:9", "licences: [a, 'b:1', c]", "licenses", "a:2,b:1,c:1"),
        ("bsub -R rusage[mem=5:b=9] x", "licences: ['b:1', c]", "LSB_SUB_RES_REQ", "rusage[mem=5:b=1:c=1]"),
        ("bsub -R rusage[a=1:duration=5] x", "licences: c", "LSB_SUB_RES_REQ", "rusage[a=1:duration=5,c=1]"),
        ("", "exclusive: true", "shared", "0"),
        ("--exclusive", "exclusive: false", "shared", "65534"),
        ("bsub x", "exclusive: true", "LSB_SUB_EXCLUSIVE", "Y"),
        ("-A soil", "project: '{project}_gpu'", "account", "soil_gpu"),
        ("-A soil_gpu", "project: '{project}_gpu'", "account", None),
        ("-A 'a,b c'", "queue: 'for-{project}'", "partition", None),
        ("bsub x", "qos: high", "qos", None),
        ("bsub x", "post_exec: tidy", "LSB_SUB3_POST_EXEC", "tidy"),
    ],
)
def test_what_is_set_is_written_in_the_schedulers_terms(line, wish, field, written):
    words = line if line.startswith("bsub") else f"sbatch {line} --wrap x"
    assert decide(words, f"rules: [{{set: {{{wish}}}}}]").edits.get(field) == written


def test_a_users_own_command_is_not_recorded_when_it_is_replaced():
    decision = decide("bsub -E 'secret --token' x", "rules: [{set: {pre_exec: prepare}}]").decision
    assert "secret" not in repr(decision)


def test_a_job_that_is_made_to_share_is_held_to_the_caps_and_one_given_whole_nodes_keeps_its_request():
    policy = "rules: [{reservation: predicted, max: {cpus: 4}, set: {exclusive: %s}}]"
    assert "CPUs 8 is above" in outcome("--exclusive -c 8", policy % "false").rejected
    assert outcome("--mem=8G", policy % "true", knowledge=knowing(100)).granted.reservation_mib == 8192


def test_a_hook_of_an_earlier_release_is_told_to_set_nothing_and_asked_for_nothing_that_it_does_not_send():
    reply = counter_for("rules: [{set: {queue: a}}, {require: qos}]")({"op": "slurm", "script": "solve"})
    assert (reply["status"], "set.partition" in reply) == ("ok", False)


def test_require_names_what_is_missing_and_counts_what_is_set():
    policy = "rules: [{name: r, require: [project, qos, walltime, queue]}, {set: {queue: a}}]"
    assert (
        outcome("-q x", policy).rejected
        == 'the job gives no project and no walltime (rule "r"). Add --account and --time.'
    )
    assert outcome("bsub -W 5 -P a x", policy).rejected is None  # LSF has no QOS


def test_the_default_memory_of_a_partition_is_no_request_and_is_that_of_the_new_one():
    config = SlurmConfig(
        constrains=False, default_memory=(DefaultMemory("a", per_host=500), DefaultMemory("b", per_host=4000))
    )
    policy = """rules: [{reservation: predicted, set: {queue: b}}, {match: {memory: absent}, warn: None given.},
                        {match: {memory: {min: 1MiB}}, reject: Given.}]"""
    result = outcome("-p a", policy, site=Site(slurm=SlurmSite(config=config)), knowledge=knowing(1000))
    assert (result.granted.reservation_mib, result.warnings[0][1]) == (1000, "None given.")


@pytest.mark.parametrize(
    ("line", "field", "least"),
    [
        ("--mem=100", "reservation_mib", 1024),
        ("bsub -M 100 x", "limit_mib", 1024),
        ("bsub -n 1 -R rusage[mem=2000] x", "cpus", 2),
        ("-c 2 -t 1", "walltime_s", 600),
        ("-c 2 -G 1", "gpus", 2),
    ],
)
def test_min_rejects_or_with_clamp_raises(line, field, least):
    bounds = f"min: {{memory: 1GiB, cpus: 2, walltime: 10m, gpus: {2 if '-G' in line else 'off'}}}"
    assert "below the minimum" in outcome(line, f"rules: [{{{bounds}}}]").rejected
    assert getattr(outcome(line, f"rules: [{{{bounds}, over_max: clamp}}]").granted, field) == least


def test_no_learned_value_goes_below_a_minimum_and_none_gets_its_job_rejected():
    result = outcome("--mem=8G", "rules: [{reservation: predicted, min: {memory: 1GiB}}]", knowledge=knowing(100))
    assert (result.rejected, result.granted.reservation_mib) == (None, 1024)


def test_a_warning_needs_no_terminal_and_no_notices():
    message = {"op": "lsf", "parm": 'LSB_SUB_COMMAND_LINE="x"\n'}
    assert (
        counter_for("notices: false\nrules: [{warn: One.}, {warn: Two.}]")(message)["notice"]
        == "jobfit: One.\njobfit: Two."
    )


@pytest.mark.parametrize("head", ["mode: shadow\nrules: [{", "rules: [{mode: shadow, "])
@pytest.mark.parametrize(
    "rule", ["set: {queue: b}", "match: {granted: {cpus: 1}}, set: {queue: b}", "reject: Never.", "warn: Mind."]
)
def test_shadow_mode_only_records(head, rule):
    result = decide("sbatch -p a --wrap x", f"{head}{rule}}}]")
    shown = decision_json(result.decision)
    assert (result.notice, "partition" in result.edits, shown["placement"]["queue"]) == ("", False, "a")
    assert (shown["rejected"], shown["warnings"]) == (None, [])
    shadow = shown["shadow"]
    assert (
        shadow["placement"]["queue"] == "b" or "Never." in (shadow["rejected"] or "") or shadow["warnings"] == ["Mind."]
    )


def test_a_move_in_shadow_mode_leaves_the_job_under_the_rules_of_its_own_queue():
    policy = "rules: [{mode: shadow, set: {queue: b}}, {match: {queue: a}, max: {cpus: 1}}]"
    decision = decide("sbatch -p a -c 2 --wrap x", policy).decision
    assert (bool(decision.outcome.rejected), decision.shadow.rejected) == (True, None)


def test_fewer_runs_in_shadow_mode_size_nothing():
    one_run = Knowledge("any", estimates=(Estimate("default", 1, 100.0, None, early_mib=200),))
    decision = decide(
        "bsub -R rusage[mem=4000] x",
        "rules: [{reservation: predicted}, {mode: shadow, min_runs: 1}]",
        knowledge=one_run,
    ).decision
    assert (decision.outcome.granted.reservation_mib, decision.shadow.granted.reservation_mib) == (4000, 200)


SIZED = """
rules:
  - {name: learned, reservation: predicted}
  - {name: large, match: {queue: big}, min: {memory: 32GiB}}
  - {name: leave, match: {queue: big, granted: {memory: {max: 8GiB}}}, set: {queue: small}, warn: It needs little.}
  - {name: little, match: {granted: {memory: {max: 2GiB}}}, warn: Tiny.}
"""
CAPPED = SIZED + "  - {name: small, match: {queue: small}, max: {memory: 64GiB, walltime: 1h}, over_max: clamp}"
TYPES = (ServerType("fat", ("f*",), ("big",)), ServerType("thin", ("t*",), ("small",), memory_mib=65536))


TOLD = (KnownQueue("small", hosts=(HostKind(65536),)), KnownQueue("big"))


@pytest.mark.parametrize("form", ["sbatch -p big --mem={} --wrap x", "bsub -q big -M {0} -R rusage[mem=40000] x"])
@pytest.mark.parametrize(
    ("policy", "site"),
    [
        (CAPPED, Site()),
        (SIZED, Site(server_types=TYPES)),
        (SIZED, Site(queues=(Queue("small", max_reservation_mib=65536),))),
        (SIZED, Site(clusters=(Cluster("lsf", TOLD), Cluster("slurm", TOLD)))),
    ],
    ids=["a cap", "a server type", "a range", "the scheduler's word"],
)
def test_a_job_that_is_sized_down_leaves_its_queue_only_where_its_ceiling_fits(form, policy, site):
    known = knowing(1000, "fat" if site.server_types else "default")
    moved, stays = (decide(form.format(mib), policy, site, known).decision for mib in (65536, 65537))
    assert (moved.queue, moved.outcome.granted.reservation_mib) == ("small", 1000)
    assert [text for _, text in moved.outcome.warnings] == ["It needs little.", "Tiny."]
    assert (stays.queue, stays.outcome.granted.reservation_mib, stays.outcome.warnings) == ("big", 32768, ())
    assert stays.outcome.notes[0].startswith('not moved by rule "leave": its ceiling of 65537 MiB')


@pytest.mark.parametrize(
    ("options", "rule", "cause"),
    [
        ("-t 61", "", "its walltime of 1h1m would be above"),
        ("", "\n  - {match: {queue: small}, reject: Closed.}", "there, Closed."),
        ("", "\n  - {match: {queue: small}, reservation: keep}", "would not grant it the same"),
    ],
)
def test_a_job_is_not_moved_to_where_it_would_be_cut_or_refused(options, rule, cause):
    decision = decide(f"sbatch -p big --mem=40G {options} --wrap x", CAPPED + rule, knowledge=knowing(1000)).decision
    assert (decision.queue, decision.outcome.rejected, cause in decision.outcome.notes[0]) == ("big", None, True)


def test_a_job_with_no_history_stays_unless_it_asks_for_little_itself():
    assert [placement(f"sbatch -p big --mem={size} --wrap x", CAPPED)["queue"] for size in ("40G", "4G")] == [
        "big",
        "small",
    ]


def test_runs_in_its_new_queue_that_need_more_keep_a_job_from_being_moved():
    estimates = (Estimate("fat", 5, 800.0, 1000), Estimate("thin", 1, 20000.0, None, withheld="too few"))
    site, known = Site(server_types=TYPES), Knowledge("any", estimates=estimates)
    assert placement("sbatch -p big --mem=40G --wrap x", SIZED, site=site, knowledge=known)["queue"] == "big"


def test_jobs_that_differ_only_in_what_a_rule_matches_do_not_share_a_decision():
    counter = counter_for(
        "rules: [{match: {granted: {cpus: 1}}, set: {queue: b}}, {match: {queue: b, name: x}, reject: No x.}]"
    )
    message = {"op": "slurm", "sets_text": "1", "script": "#!/bin/sh\n#JOBFIT signature=s\nsolve", "job.partition": "a"}
    assert [counter({**message, "job.name": name}).get("set.partition") for name in "yxy"] == ["b", None, "b"]


def test_explain_shows_the_placement_and_the_warnings(tmp_path):
    with Rig(tmp_path, "university") as rig:
        done = rig.jobfit("explain", "--json", "--", "sbatch", "-A", "a", "-C", "ib", "-G", "2", "--wrap", "x")
    shown = json.loads(done.stdout)
    assert shown["placement"] == {"queue": "gpu", "qos": None, "project": "a", "constraint": "ib"}
    assert (shown["requested"]["gpus"], shown["granted"]["cpus"], len(shown["warnings"])) == (2, 16, 1)


def test_the_policies_of_the_first_release_decide_as_they_did():
    cases = [json.loads(line) for line in (ROOT / "tests/cases/released-decisions.jsonl").read_text().splitlines()]
    every = (ROOT / "tests/cases/released-policy.yaml").read_text()
    for case in cases:
        known = knowing(case["learned_mib"]) if case["learned_mib"] else None
        now = decide(case["submit"], every if case["policy"] == "every" else case["policy"], knowledge=known).decision
        granted = list(now.outcome.granted.to_json().values())
        assert {**case, "granted": granted, "rejected": now.outcome.rejected, "mode": now.mode} == case
    assert len(cases) == 200
