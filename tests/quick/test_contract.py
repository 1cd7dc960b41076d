"""What a decision means, the same on every scheduler: LSF, Slurm, and a toy that only the tests have."""

import pytest

from esub.request import Submitter
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.resources import ABSENT, Resources
from jobcore.schedulers.traits import REGISTRY
from jobcore.site.model import Queue, ServerType, Site
from jobcore.tag import Tag
from support.deciding import ALICE, KEY, decide, knowing
from support.toy import TOY

SPELLINGS = {
    "lsf": {
        "cpus": "-n {} -R span[hosts=1]",
        "mib": "-R rusage[mem={}]",
        "minutes": "-W {}",
        "queue": "-q {}",
        "project": "-P {}",
        "name": "-J {}",
        "host": "-m {}",
        "feature": "-R select[{}]",
        "spread": "-n {} -R span[ptile=1]",
    },
    "slurm": {
        "cpus": "-c {}",
        "mib": "--mem={}",
        "minutes": "-t {}",
        "queue": "-p {}",
        "project": "-A {}",
        "name": "-J {}",
        "host": "-w {}",
        "feature": "-C {}",
        "spread": "-n {0} -N {0}",
    },
}
SPELLINGS["toy"] = {name: name + "={}" for name in SPELLINGS["lsf"]}
TYPES = Site(
    server_types=(
        ServerType("small", ("s*",), ("short", "any")),
        ServerType("big", ("b*",), ("long", "any"), ("nvme",)),
    )
)


@pytest.fixture(params=SPELLINGS)
def ask(request, monkeypatch):
    monkeypatch.setitem(REGISTRY, TOY.name, TOY)
    spelling = SPELLINGS[request.param]

    def submit(policy="default", command="solve in.dat", interactive=False, **given):
        options = " ".join(spelling[name].format(given.pop(name)) for name in list(given) if name in spelling).split()
        if request.param == "lsf":
            words = ["bsub", *["-Is"] * interactive, *options, command]
        elif request.param == "toy":
            words = ["tsub", *["interactive"] * interactive, *options, "--", command]
        else:
            words = ["srun", *options, *command.split()] if interactive else ["sbatch", *options, "--wrap", command]
        submit.last = decide(words, policy, **given)
        return submit.last.decision.outcome

    return submit


def rule(body):
    return f"rules: [{{name: r, {body}}}]"


@pytest.mark.parametrize(
    ("asked", "granted"),
    [({"mib": 16384}, (16, 16384)), ({"cpus": 8}, (8, 8192)), ({"cpus": 2, "mib": 2500}, (3, 3072))],
)
def test_the_larger_side_of_the_ratio_wins(ask, asked, granted):
    assert ask("teras", **asked).granted == Resources(*granted)


def test_fifteen_days_are_rejected_with_the_maximum_and_the_rule(ask):
    assert ask("teras", minutes=14 * 1440).rejected is None
    assert 'walltime 15d is above the maximum of 14d (rule "fits-one-host")' in ask("teras", minutes=15 * 1440).rejected


def test_a_rejection_names_the_rule_that_raised_the_request(ask):
    assert 'CPUs 300 (set by rule "one-gigabyte-per-cpu"' in ask("teras", mib=300 * 1024).rejected


def test_too_many_hosts_are_rejected(ask):
    assert "hosts 4 is above the maximum of 1" in ask("teras", spread=4).rejected


def test_caps_clamp_where_the_admin_says_so(ask):
    policy = rule("max: {cpus: 4, memory: 1GiB, walltime: 1h}, over_max: clamp")
    assert ask(policy, cpus=9, mib=5000, minutes=999).granted == Resources(4, 1024, ABSENT, 3600)
    assert ask(rule("max: {hosts: 2}, over_max: clamp"), spread=4).granted.hosts == 2


def test_an_unlimited_walltime_is_above_every_cap(ask):
    assert "walltime unlimited is above" in ask("teras", minutes=0).rejected


def test_defaults_fill_only_what_is_absent(ask):
    policy = rule("defaults: {cpus: 2, memory: 3GiB, walltime: 2h}")
    assert ask(policy).granted == Resources(2, 3072, ABSENT, 7200)
    assert ask(policy, cpus=1, mib=10, minutes=5).changes == ()


def test_actions_apply_in_their_own_order_whatever_that_of_the_rules(ask):
    rules = ["{name: a, ratio: {memory_per_cpu: 1GiB}}", "{name: b, reservation: predicted}"]
    for ordered in (rules, rules[::-1]):
        assert ask(f"rules: [{', '.join(ordered)}]", mib=16384, knowledge=knowing(1500)).granted == Resources(2, 2048)


def test_a_later_rule_can_lift_a_cap(ask):
    policy = "rules: [{name: a, max: {cpus: 2}}, {name: b, match: {user: alice}, max: {cpus: unlimited}}]"
    assert ask(policy, cpus=8).rejected is None
    assert ask(policy, cpus=8, submitter=Submitter(1, "bob")).rejected


@pytest.mark.parametrize(
    ("match", "fits", "misses"),
    [
        ("user: [al*, carol]", {}, {"submitter": Submitter(1, "bob")}),
        ("group: eda", {}, {"submitter": Submitter(1, "bob", ("staff",))}),
        ("queue: [normal, no]", {"queue": "no"}, {"queue": "short"}),
        ("project: 007", {"project": "007"}, {"project": "7"}),
        ("name: '*_sweep?'", {"name": "vdd_sweep1"}, {"name": "vdd_sweep"}),
        ("command: ngspice", {"command": "time /opt/bin/ngspice -b a.cir"}, {"command": "cat ngspice"}),
        ("command: bwa mem *", {"command": "bwa mem ref.fa"}, {"command": "bwa index ref.fa"}),
        ("interactive: yes", {"interactive": True}, {}),
        ("queue: a, user: bob", {"queue": "a", "submitter": Submitter(1, "bob")}, {"queue": "a"}),
    ],
)
def test_matching(ask, match, fits, misses):
    policy = rule(f"match: {{{match}}}, reservation: 64MiB")
    assert (ask(policy, **fits).granted.reservation_mib, ask(policy, **misses).granted.reservation_mib) == (64, ABSENT)


def test_shadow_mode_changes_nothing_and_records_what_it_would(ask):
    outcome = ask("observe", mib=4000, knowledge=knowing(100))
    assert (outcome.granted.reservation_mib, outcome.changes) == (4000, ())
    assert ask.last.decision.shadow.granted.reservation_mib == 100
    assert ask("mode: shadow\n" + rule("max: {cpus: 1}"), cpus=2).rejected is None


def test_a_rule_may_have_its_own_mode(ask):
    trial = "rules: [{name: a, reservation: 1GiB}, {name: b, mode: shadow, defaults: {walltime: 1h}}]"
    assert ask(trial).granted == Resources(1, 1024)
    assert ask.last.decision.shadow.granted.walltime_s == 3600
    assert ask("mode: shadow\n" + rule("mode: enforce, reservation: 1GiB")).granted.reservation_mib == 1024
    exempt = "rules: [{name: a, match: {user: alice}, mode: off}, {name: b, mode: enforce, reservation: 1GiB}]"
    assert ask(exempt).changes == ()
    assert (ask.last.edits, ask.last.environment) == ({}, {})


def test_a_learned_value_lowers_the_reservation_and_never_raises_it(ask):
    assert ask(mib=4000, knowledge=knowing(100)).granted == Resources(1, 100)
    assert ask(mib=80, knowledge=knowing(100)).changes == ()


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"environment": {"JOBFIT_OPT_OUT": "1"}}, "opted out"),
        ({"command": "#JOBFIT opt-out\nsolve"}, "opted out"),
        ({"command": "#JOBFIT --Opt_Out\nsolve"}, "opted out"),
        ({"command": "#jobfit optout\nsolve"}, "opted out"),
        ({"interactive": True}, "interactive"),
        ({"command": "bash"}, "shell"),
        ({"command": "dask worker tcp://a:1"}, "pilot"),
        ({"knowledge": knowing(100, usual_mib=2000)}, "more than the usual"),
        ({"knowledge": knowing(100, usual_mib=4000, failed_mib=2000)}, "with which a run failed"),
        ({"knowledge": knowing(100, cpus=1), "cpus": 2}, "more CPUs"),
    ],
)
def test_some_jobs_keep_their_request_and_are_told_why(ask, given, reason):
    outcome = ask(**{"mib": 4000, "knowledge": knowing(100), **given})
    assert outcome.changes == ()
    assert reason in outcome.notes[0]


def test_policy_can_forbid_the_opt_out(ask):
    policy = rule("reservation: predicted, allow_opt_out: no")
    assert ask(policy, mib=4000, knowledge=knowing(100), environment={"JOBFIT_OPT_OUT": "1"}).changes


def test_a_heap_size_is_a_floor(ask):
    assert 2048 < ask(mib=8000, command="java -Xmx2g -jar a.jar", knowledge=knowing(100)).granted.reservation_mib < 2600


def test_a_lowered_reservation_stays_within_the_queues_range(ask):
    site = Site(queues=(Queue("big", min_reservation_mib=512),))
    assert ask(mib=4000, queue="big", site=site, knowledge=knowing(100)).granted.reservation_mib == 512


@pytest.mark.parametrize(
    ("where", "granted"),
    [({"queue": "short"}, 100), ({"queue": "any"}, 300), ({}, 300), ({"host": "s1"}, 100), ({"feature": "nvme"}, 300)],
)
def test_the_server_type_comes_from_the_request_and_the_safest_value_wins(ask, where, granted):
    knowledge = Knowledge("any", estimates=(Estimate("small", 5, 70, 100), Estimate("big", 5, 220, 300)))
    assert ask(mib=4000, site=TYPES, knowledge=knowledge, **where).granted.reservation_mib == granted


def test_a_possible_server_type_with_no_runs_means_no_value(ask):
    outcome = ask(mib=4000, queue="any", site=TYPES, knowledge=knowing(100, "small"))
    assert outcome.notes == ("no learned value: no run of this kind has finished on big yet",)


def test_each_job_gets_its_own_pvm_id(ask):
    ids = {(ask("teras"), ask.last.environment["PVM_VMID"])[1] for _ in range(3)}
    assert len(ids) == 3


def test_a_rewritten_request_keeps_its_tag_and_its_ceiling(ask):
    ask(mib=4000, knowledge=knowing(100))
    inherited = {"JOBFIT_TAG": ask.last.environment["JOBFIT_TAG"]}
    assert ask(mib=100, knowledge=knowing(50), environment=inherited).changes == ()
    assert {**inherited, **ask.last.environment}["JOBFIT_TAG"] == inherited["JOBFIT_TAG"]


def test_a_job_submitted_from_a_job_is_decided_for_itself(ask):
    parent = {"JOBFIT_SIGNATURE": "pipeline"}
    ask(mib=4000, knowledge=knowing(100), environment=parent)
    signature = ask.last.decision.signature
    ask(mib=500, command="other", knowledge=knowing(50), environment={**parent, **ask.last.environment})
    tag = Tag.open(ask.last.environment["JOBFIT_TAG"], KEY, ALICE.uid)
    assert (tag.granted.reservation_mib, tag.signature != signature) == (50, True)


def test_the_user_or_the_policy_can_name_a_signature(ask):
    def signature(command, **given):
        ask(command=command, **given)
        return ask.last.decision.signature

    named = {"environment": {"JOBFIT_SIGNATURE": "mine"}}
    assert signature("a") != signature("b")
    assert signature("a", **named) == signature("b", **named) == signature("#JOBFIT signature=mine\nc")
    by_name = {"policy": rule("signature: '{name}'")}
    assert (
        signature("a", name="x", **by_name)
        == signature("b", name="x", **by_name)
        != signature("a", name="y", **by_name)
    )
