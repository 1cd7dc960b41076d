"""For any request and policy: a rewrite parses, says what was granted, keeps the rest, and is final."""

import re

from hypothesis import given
from hypothesis import strategies as st

from esub.lsf import adapter as lsf
from esub.lsf.syntax.parm import format_parm, parse_parm
from esub.request import Work
from esub.signature.identify import identify
from esub.slurm import adapter as slurm
from jobcore import codec
from jobcore.records import DecisionRecord
from jobcore.resources import number
from jobcore.service.wire import prefixed
from jobcore.site.model import LsfSite, Site
from support.deciding import counter_for, knowing

sizes = st.sampled_from([1, 7, 100, 1000, 1024, 4097, 65536])
counts = st.sampled_from([1, 2, 3, 8, 48])


def maybe(*choices):
    return st.sampled_from([None, *choices])


policies = st.fixed_dictionaries(
    {
        "reservation": maybe("predicted", "predicted", "strip", "3GiB"),
        "ratio": maybe("{memory_per_cpu: 1GiB}", "{memory_per_cpu: 1000MiB}"),
        "memory_limit": maybe("strip", "reservation", "5GiB"),
        "defaults": maybe("{cpus: 2, memory: 2GiB, walltime: 1h}"),
        "max": maybe(
            "{hosts: 1}", "{cpus: 6, memory: 10000MiB, walltime: 2h}, over_max: clamp", "{hosts: 2}, over_max: clamp"
        ),
    }
).map(lambda keys: "rules: [{allow_opt_out: yes, " + ", ".join(f"{k}: {v}" for k, v in keys.items() if v) + "}]")
knowledge = st.none() | sizes.map(knowing)
sites = st.builds(
    LsfSite,
    unit=st.sampled_from(["KB", "MB", "GB"]),
    reserve_per=st.sampled_from(["job", "task", "host"]),
    limit_per=st.sampled_from(["job", "task"]),
).map(lambda lsf_site: Site(lsf=lsf_site))
KEPT = ["lic=2", "shmem=5", "maxmem>64", "avx2", "order[-mem]", "same[model]", "affinity[core(2)]"]


@st.composite
def parms(draw):
    size = f"{draw(sizes)}{draw(st.sampled_from(['', '', '.5', 'MB', 'G']))}"
    items = [draw(maybe(f"mem={size}", f"mem={size}", f"mem={size}/task")), draw(maybe("lic=2", "shmem=5"))]
    usage = draw(st.sampled_from([":", ","])).join(draw(st.permutations([item for item in items if item])))
    sections = [
        usage and f"rusage[{usage}]",
        draw(maybe(f"select[mem>{size}]", f"select[avx2 && mem>={size}]", "select[maxmem>64]")),
        draw(maybe("span[hosts=1]", "span[ptile=2]")),
        draw(maybe("order[-mem]", "same[model]", "affinity[core(2)]")),
    ]
    tasks = draw(st.none() | counts)
    parm = {
        lsf.RES_REQ: " ".join(draw(st.permutations([section for section in sections if section]))),
        "LSB_SUB_COMMAND_LINE": "solve in.dat",
        lsf.LIMIT: draw(st.none() | sizes),
        lsf.WALLTIME: draw(maybe(60, 86400)),
        lsf.TASKS: tasks,
        lsf.MAX_TASKS: tasks and tasks + draw(st.sampled_from([0, 0, 0, 4])),
    }
    return parse_parm(format_parm({name: value for name, value in parm.items() if value}))


@st.composite
def descriptions(draw):
    memory = draw(maybe("min_mem_per_node", "min_mem_per_cpu"))
    nodes = draw(maybe((1, 1), (2, 2), (1, 4)))
    fields = {
        "cpus_per_task": draw(st.none() | counts),
        "num_tasks": draw(maybe(4, 6)),
        "time_limit": draw(maybe(1, 1440, slurm.INFINITE)),
        **({memory: draw(sizes | st.just(0))} if memory else {}),
        **(dict(zip(("min_nodes", "max_nodes"), nodes)) if nodes else {}),
    }
    return {name: str(value) for name, value in fields.items() if value is not None}


def check_promises(decision, policy):
    asked, granted = decision.requested, decision.outcome.granted
    assert 0 not in vars(granted).values()
    if "clamp" not in policy and number(asked.cpus):
        assert granted.cpus >= asked.cpus
    assert {change.field for change in decision.outcome.changes} == {
        n for n in vars(asked) if vars(asked)[n] != vars(granted)[n]
    }


@given(parms(), policies, sites, knowledge)
def test_lsf(parm, policy, site, known):
    def rewrite(before, **inherited):
        lines = "".join(f'{name}="{value}"\n' for name, value in before.items())
        reply = counter_for(policy, site, known)({"op": "lsf", "parm": lines, "cwd": "/", **inherited})
        after = {**before, **parse_parm(reply.get("modify", ""))}
        tag = re.search(r'JOBFIT_TAG="(.*)"', reply.get("environment", ""))
        after = {name: value for name, value in after.items() if value != "SUB_RESET" and name != lsf.DESCRIPTION}
        return after, codec.loads(DecisionRecord, reply["record"]), tag and tag[1]

    after, decision, tag = rewrite(parm)
    if decision.outcome.rejected:
        assert after == parm
        return
    check_promises(decision, policy)
    assert lsf.read_job(after, site, "/", {}).request.resources.to_json() == decision.outcome.granted.to_json()
    assert [part for part in KEPT if part in after.get(lsf.RES_REQ, "")] == [
        p for p in KEPT if p in parm.get(lsf.RES_REQ, "")
    ]
    assert after["LSB_SUB_COMMAND_LINE"] == parm["LSB_SUB_COMMAND_LINE"]
    assert rewrite(after, **{"env.JOBFIT_TAG": tag})[0] == after


@given(descriptions(), policies, knowledge)
def test_slurm(description, policy, known):
    def rewrite(before, **inherited):
        fields = {f"job.{name}": value for name, value in before.items()}
        reply = counter_for(policy, knowledge=known)(
            {"op": "slurm", "script": "#!/bin/sh\nsolve", **fields, **inherited}
        )
        after = {
            name: value for name, value in {**before, **prefixed(reply, "set.")}.items() if name != "admin_comment"
        }
        return after, codec.loads(DecisionRecord, reply["record"]), reply.get("env.JOBFIT_TAG")

    after, decision, tag = rewrite(description)
    if decision.outcome.rejected:
        assert after == description
        return
    check_promises(decision, policy)
    assert slurm.read_job(after, Work("x"), Site()).request.resources.to_json() == decision.outcome.granted.to_json()
    assert not {"min_mem_per_node", "min_mem_per_cpu"} <= after.keys()
    assert after.get("num_tasks") == description.get("num_tasks")
    assert rewrite(after, **{"env.JOBFIT_TAG": tag})[0] == after


SHELL = st.lists(
    st.sampled_from(
        [
            *"'\"`$(){}<>|&;#=\\-./ \n\t",
            "<<E",
            "E",
            "bash",
            "-c",
            "python",
            "env",
            "eval",
            "cd",
            "$@",
            "x",
            "7",
            "-Xmx",
            "0g",
            "singularity exec",
            "srun -n",
            "export",
            "#!",
            "�",
            "²",
            "--mem",
            "snakemake --allowed-rules",
            ".command.sh",
        ]
    ),
    max_size=30,
).map("".join)


@given(SHELL, SHELL)
def test_any_text_has_an_identity(text, script):
    identity = identify(Work(text, ("a", "1"), "/d"), lambda path: script)
    assert identity == identify(Work(text, ("a", "1"), "/d"), lambda path: script)
    assert identity.label.isascii()


@given(st.text(alphabet="[]{}()=:,|>/ .\"'0159GBmemrusagselctpn", max_size=40), policies)
def test_any_requirement_is_decided_or_passed(text, policy):
    parm = format_parm({lsf.RES_REQ: f"rusage[mem={text}", "LSB_SUB_COMMAND_LINE": "solve"})
    assert counter_for(policy, knowledge=knowing(50))({"op": "lsf", "parm": parm})["status"] in ("ok", "pass", "reject")
