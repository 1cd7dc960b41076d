"""For any rules that place or admit a job: the scheduler gets what is recorded, and the rewrite is final."""

import re

from hypothesis import given
from hypothesis import strategies as st

from esub.lsf import adapter as lsf
from esub.lsf.syntax.parm import format_parm, parse_parm
from esub.request import Work
from esub.routing.moves import text_of
from esub.slurm import adapter as slurm
from jobcore import codec
from jobcore.records import DecisionRecord
from jobcore.service.wire import prefixed
from jobcore.site.model import Site
from support.deciding import counter_for, knowing

MATCHES = [
    *("queue: a", "queue: b", "queue: absent", "project: absent", "constraint: x", "exclusive: true", "given: memory"),
    *("memory: {max: 2GiB}", "memory: {min: 3GiB}", "memory: absent", "cpus: {min: 4}", "cpus: absent"),
    *("gpus: {min: 1}", "walltime: absent", "cpus_per_gpu: {max: 2}", "hosts: absent", "licences: l"),
]
SETS = [
    *("queue: a", "queue: b", "queue: [b, c]", "qos: q", "project: '{project}_x'", "project: p", "constraint: [x, y]"),
    *("licences: ['l:2', m]", "exclusive: true", "exclusive: false", "mail: '{user}'", "admin_comment: seen"),
]
ACTIONS = [
    *(f"set: {{{each}}}" for each in SETS),
    *("reject: Never.", "warn: Mind.", "require: [project]", "reservation: predicted", "reservation: predicted"),
    *("ratio: {cpus_per_gpu: 4}", "ratio: {memory_per_cpu: 1GiB}", "defaults: {memory: 2GiB, walltime: 1h, cpus: 2}"),
    *("min: {memory: 1GiB}", "min: {memory: 3GiB, cpus: 3, gpus: 2}, over_max: clamp", "max: {hosts: 1}"),
    *("max: {gpus: 2, cpus: 6}, over_max: clamp", "max: {memory: 8GiB}"),
]


def maybe(*choices):
    return st.sampled_from([None, *choices])


@st.composite
def rule(draw):
    if draw(st.integers(0, 5)) == 0:
        return f"{{match: {{granted: {{memory: {{max: 1GiB}}}}}}, set: {{{draw(st.sampled_from(SETS))}}}}}"
    conditions = [f"{key}: {{{text}}}, " for key in ("match", "unless") if (text := draw(maybe(*[None] * 9, *MATCHES)))]
    return f"{{{''.join(conditions)}{draw(st.sampled_from(ACTIONS))}}}"


policies = st.lists(rule(), min_size=1, max_size=7).map(lambda rules: f"rules: [{', '.join(rules)}]")
knowledge = maybe(knowing(300), knowing(2500))


def present(fields):
    return st.fixed_dictionaries(fields).map(lambda drawn: {name: value for name, value in drawn.items() if value})


parms = present(
    {
        "LSB_SUB_COMMAND_LINE": st.just("solve"),
        "LSB_SUB_QUEUE": maybe("a", "b"),
        "LSB_SUB_PROJECT_NAME": maybe("p", "p_x"),
        "LSB_SUB_EXCLUSIVE": maybe(None, None, "Y"),
        "LSB_SUB4_GPU_REQ": maybe(None, "num=1", "num=3:gmodel=a", "num=1/task", "-"),
        lsf.LIMIT: maybe("500", "4000"),
        lsf.RES_REQ: maybe(
            "rusage[mem=4000]",
            "select[x || z] rusage[mem=500:l=5] span[hosts=1]",
            "select[mem>4000 && x] rusage[mem=4000:ngpus_physical=4]",
            "z span[ptile=2]",
        ),
    }
).flatmap(lambda parm: st.sampled_from([parm, {**parm, lsf.TASKS: "4", lsf.MAX_TASKS: "4"}]))
descriptions = present(
    {
        "partition": maybe("a", "b", "a,b"),
        "account": maybe("p", "p_x"),
        "features": maybe("x", "x|z", "[x*1&z*1]"),
        "licenses": maybe("l", "k:2,l:5"),
        "shared": maybe(None, None, "0"),
        "num_tasks": maybe("2"),
        "time_limit": maybe("5"),
    }
).flatmap(
    lambda fields: st.tuples(
        st.sampled_from([{}, {"min_mem_per_node": "4000"}, {"min_mem_per_node": "500"}, {"min_mem_per_cpu": "2000"}]),
        st.sampled_from([{}, {"min_nodes": "2", "max_nodes": "2"}, {"cpus_per_task": "4"}]),
        st.sampled_from(
            [
                {},
                {"tres_per_node": "gres/gpu:3"},
                {"tres_per_task": "gres/gpu:a:1"},
                {"tres_per_job": "gres/gpu:1", "cpus_per_tres": "gres/gpu:2"},
            ]
        ),
    ).map(lambda parts: {**fields, **parts[0], **parts[1], **parts[2]})
)


def check_agreement(request, record):
    """The request that the scheduler gets, against the record."""
    moves = {move.field: move.after for move in record.outcome.moves if move.field != "admin_comment"}
    assert {key: text_of(request, key) for key in moves} == moves
    resources = request.if_shared[0] if moves.get("exclusive") == "true" and request.if_shared else request.resources
    if record.outcome.granted.cpus == resources.cpus or "exclusive" not in moves:
        assert (resources.to_json(), resources.gpus) == (record.outcome.granted.to_json(), record.outcome.granted.gpus)


@given(parms, policies, knowledge)
def test_lsf(parm, policy, known):
    def rewrite(before, **inherited):
        reply = counter_for(policy, knowledge=known)(
            {"op": "lsf", "parm": format_parm(before), "cwd": "/", **inherited}
        )
        after = {**before, **parse_parm(reply.get("modify", ""))}
        after = {name: value for name, value in after.items() if value != "SUB_RESET" and name != lsf.DESCRIPTION}
        return after, reply

    after, reply = rewrite(parm)
    if reply["status"] == "reject":
        assert after == parm
        return
    check_agreement(lsf.read_job(after, Site(), "/", {}).request, codec.loads(DecisionRecord, reply["record"]))
    again, reply = rewrite(after, **{"env.JOBFIT_TAG": re.search(r'JOBFIT_TAG="(.*)"', reply["environment"])[1]})
    assert (again, reply["status"]) == (after, "ok")


@given(descriptions, policies, knowledge)
def test_slurm(description, policy, known):
    def rewrite(before, **inherited):
        fields = {f"job.{name}": value for name, value in before.items()}
        message = {"op": "slurm", "sets_text": "1", "script": "#!/bin/sh\nsolve", **fields, **inherited}
        reply = counter_for(policy, knowledge=known)(message)
        after = {**before, **prefixed(reply, "set.")}
        return {**after, "admin_comment": re.sub(r" ?jobfit\S+", "", after.get("admin_comment", ""))}, reply

    after, reply = rewrite(description)
    if reply["status"] == "reject":
        assert after == {**description, "admin_comment": ""}
        return
    check_agreement(slurm.read_job(after, Work("x"), Site()).request, codec.loads(DecisionRecord, reply["record"]))
    again, reply = rewrite(after, **{"env.JOBFIT_TAG": reply["env.JOBFIT_TAG"]})
    assert (again, reply["status"]) == (after, "ok")


def test_a_tag_admits_no_other_job_and_nothing_under_another_policy():
    policy = "rules: [{match: {queue: absent}, set: {queue: a}}, {match: {given: queue}, reject: Name none.}]"
    message = {"op": "slurm", "sets_text": "1", "script": "#!/bin/sh\nsolve"}
    again = {**message, "job.partition": "a", "env.JOBFIT_TAG": counter_for(policy)(message)["env.JOBFIT_TAG"]}
    assert counter_for(policy)(again)["status"] == "ok"
    for other in ({"job.partition": "b"}, {"job.qos": "q"}, {"job.cpus_per_task": "2"}, {"script": "#!/bin/sh\nmine"}):
        assert counter_for(policy)({**again, **other})["status"] == "reject"
    assert counter_for(policy.replace("none", "no queue"))(again)["status"] == "reject"


def test_a_request_that_an_earlier_policy_rewrote_keeps_its_tag_if_no_rule_objects():
    message = {"op": "slurm", "sets_text": "1", "script": "#!/bin/sh\nsolve", "job.min_mem_per_node": "4000"}
    tag = counter_for("default", knowledge=knowing(500))(message)["env.JOBFIT_TAG"]
    later = counter_for("rules: [{reservation: predicted, warn: Mind.}]", knowledge=knowing(100))
    reply = later({**message, "job.min_mem_per_node": "500", "env.JOBFIT_TAG": tag})
    assert (reply["status"], reply["env.JOBFIT_TAG"], "set.min_mem_per_node" in reply) == ("ok", tag, False)
