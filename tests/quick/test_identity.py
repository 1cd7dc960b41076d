"""What tells one kind of job from another: signatures, families, variants, and the inputs that engines name."""

import base64
import itertools
import json
import os
import shutil
import subprocess

import pytest

from esub.pipeline import Pipeline
from esub.request import Work
from esub.settings import VERSION, Settings
from esub.signature import imported
from esub.signature.digests import digest
from esub.signature.identify import identify
from esub.signature.recent import RecentIdentities
from esub.signature.variables import EXPORTS
from esub.submit import answer as answer_hook
from jobcore.site.model import Site
from jobfit.client.hook_emulation import read_submission, submit
from support import costly
from support.deciding import ALICE, KEY, counter_for, policy_of
from support.rig import ROOT, Rig

CASES = [json.loads(line) for line in (ROOT / "tests/cases/identities.jsonl").read_text().splitlines()]
RELEASED = [json.loads(line) for line in (ROOT / "tests/cases/released-digests.jsonl").read_text().splitlines()]


def identity(text, cwd="/p", name="", files=None, arguments=()):
    return identify(Work(text, arguments, cwd, name), (files or {}).get)


def submitted(job, directory, monkeypatch):
    """The identity with which the job comes to its decision."""
    for name, text in {"job.sh": job.get("script", ""), **job.get("files", {})}.items():
        (directory / name).write_text(text)
    seen, decide = [], Pipeline.decide

    def note(pipeline, route, submitter, identity, **options):
        seen.append(identity)
        return decide(pipeline, route, submitter, identity, **options)

    with monkeypatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(Pipeline, "decide", note)
        submit(read_submission(job["argv"], Site(), job.get("env", {}), str), counter_for("default"), dry=True)
    return seen[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, tmp_path, monkeypatch):
    identities = [submitted(job, tmp_path, monkeypatch) for job in case["jobs"]]
    assert [each.unlearnable for each in identities] == [None] * len(identities)
    if "label" in case:
        assert identities[0].label == case["label"]
    for first, second in itertools.combinations(identities, 2):
        if case["relation"] in ("same", "different"):
            assert (first.digest == second.digest) == (case["relation"] == "same")
        else:
            assert (first.family == second.family) == (case["relation"] == "related")


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["text"][-40:])
def test_the_released_digest_can_still_be_found(case):
    found = identity(case["text"], name=case.get("name", ""))
    assert (found.earlier or found.previous or found.digest) == case["digest"]
    assert found.earlier != found.digest
    assert case["imported"] in imported.of_submission(Work(case["text"], cwd="/p"), found, None)


@pytest.mark.parametrize(
    "text",
    ["samtools sort -@ 4 -o b.bam a.bam", "python t.py --model resnet50 --seed 1", "srun -n 4 ./sim 3", "t=(a b); x"],
)
def test_a_job_with_nothing_new_keeps_its_digest(text):
    assert identity(text).earlier is None


def test_a_digest_that_stood_for_any_program_is_not_handed_on():
    assert identity("$(which orca) ring.inp").earlier is None


@pytest.mark.parametrize(
    "text",
    ["bash", "mpirun.lsf $PROGRAM", "jsrun -n 1 bash", "apptainer run a.sif $COMMAND", "$(which $X) a", "jsrun " * 9],
)
def test_what_can_run_anything_has_no_family(text):
    assert (bool(identity(text).unlearnable), identity(text).family) == (True, None)


def test_a_script_behind_a_launcher_is_read():
    found = identity("mpirun.lsf /p/run.sh", files={"/p/run.sh": "#!/bin/sh\njava -Xmx2g -jar a.jar\n"})
    assert (found.label, found.read_files, found.floor_mib > 2048) == ("a.jar", True, True)


def test_the_policy_can_match_both_a_launcher_and_its_program():
    assert {"torchrun", "train.py"} <= set(identity("torchrun train.py").programs)


@pytest.mark.parametrize(
    ("text", "cwd"),
    [
        ("fastqc a.fq", "/scratch/{}/qc"),
        ("python /home/{0}/tools/fit.py --config /home/{0}/a.yaml", "/work"),
        ("source /gpfs/home/{}/env/bin/activate; solve", "/work"),
        ("cd /data/{0}; solve", "/home/{0}"),
        ("/scratch/{0}/bin/solve", "/home/{0}/a"),
        ("python /lab/{0}/fit.py", "/lab/{0}"),
        ("python -m snakemake --snakefile /lab/{0}/Snakefile --allowed-rules trim --cores 1", "/lab/{0}"),
    ],
)
def test_two_users_who_run_the_same_have_one_portable_digest(text, cwd):
    alice, bob = (identity(text.format(user), cwd.format(user)) for user in ("alice", "bob17"))
    assert (alice.portable, alice.family) == (bob.portable, bob.family)
    assert alice.digest != bob.digest


@pytest.mark.parametrize("text", ["bowtie2 -x /ref/{}/genome", "cd blocks/{}; make", "python /home/alice/{}.py"])
def test_a_portable_digest_still_tells_work_apart(text):
    assert identity(text.format("yeast")).portable != identity(text.format("wheat")).portable


@pytest.mark.parametrize(
    "text",
    ["spectre {}.scs", "count --sample {}", "solve < {}.dat", "S={}; fastqc data/$S.fq", "qc --in {}/reads.fq"],
)
def test_the_variant_follows_the_data(text):
    assert identity(text.format("bandgap")).variant != identity(text.format("pll")).variant


def test_the_variant_follows_a_scripts_parameter():
    first, second = (identity("quantify reads/$1.fq", arguments=(name,)) for name in ("ERR000101", "ERR004512"))
    assert (first.digest == second.digest, first.variant == second.variant) == (True, False)


@pytest.mark.parametrize("rest", ["--seed 4", "-o b.out", "> b.log", "--lr 0.1", "/tmp/b.dat", "--save_dir runs/b"])
def test_seeds_outputs_and_temporary_names_make_no_variant(rest):
    assert identity(f"solve {rest}").variant is None


@pytest.mark.parametrize(
    "text",
    [
        "solve --seed {0} s{0}.fq",
        "solve --seed {0} a.fq",
        "./solver {0}",
        "X={0}; mpirun.lsf ./solver $X",
        "python t.py --config run_{0}.yaml --localmem 12",
        "python t.py --config c{0}.yaml",
        "python -m snakemake --target-jobs a:s={0} --allowed-rules a --wait-for-files s{0}.fq",
    ],
)
def test_a_job_of_a_sweep_has_the_identity_that_it_has_alone(text):
    recent = RecentIdentities()
    for number in ("101", "102", "103", "128", "104", "105", "961", "962", "063", "064", "960"):
        work = Work(text.format(number), cwd="/p")
        assert recent.identify(work, {}.get, None, 1) == identify(work, {}.get)


def test_jobs_that_differ_only_in_their_exports_are_not_taken_for_one():
    recent = RecentIdentities()
    works = [Work("solve -n $N", environment=((EXPORTS, f"all, N={size}"),)) for size in (10, 20, 30)]
    assert len({recent.identify(work, {}.get, None, 1).digest for work in works}) == 3


def answer(message):
    return answer_hook(Pipeline(Settings(VERSION, Site(), policy_of("default")), KEY), ALICE, message)


def test_exports_reach_slurmctld_through_the_hint():
    def signature(size):
        message = costly.slurm("solve -n $N")
        hint = answer({**message, "op": "slurm-hint", f"env.{EXPORTS}": f"ALL,N={size}"}).reply["hint"]
        return answer({**message, "env.JOBFIT_HINT": f":{hint}"}).result.record.signature

    assert signature(10) != signature(90)


def test_cli_filter_passes_on_what_is_exported_and_a_deadline(tmp_path_factory, needs):
    lua = shutil.which("lua5.1")
    modules = "require 'socket.unix'; require 'posix.stdlib'"
    needs(lua and subprocess.run([lua, "-e", modules]).returncode == 0, "lua5.1, lua-socket and lua-posix")
    driver = """slurm = {SUCCESS = 0}
    dofile("hooks/cli_filter.lua")
    slurm_cli_pre_submit({type = "sbatch", wrap = "solve -n $N", chdir = "/p", export = os.getenv("LIST"),
                          deadline = os.getenv("DEADLINE")}, 0)
    print(os.getenv("JOBFIT_HINT"))"""
    with Rig(tmp_path_factory.mktemp("lua"), "default", {"deadlines": {"submit": "30s"}}) as rig:
        rig.install("slurm").start("submit")

        def hint(listed, deadline="Unknown"):
            environment = {**os.environ, "N": "90", "LIST": listed, "DEADLINE": deadline}
            return subprocess.check_output([lua, "-e", driver], cwd=rig.directory, env=environment, text=True)

        assert hint("ALL") == ":\n" != hint("ALL,N=10") != hint("ALL,N=90") == hint("ALL,N")
        assert hint("ALL", "2030-01-01T18:00:00") == ",deadline:\n"


@pytest.mark.parametrize("field", ["family", "portable", "variant", "earlier", "previous"])
@pytest.mark.parametrize("value", ["", "a" * 25, "/home/alice", "\udc80"])
def test_a_hint_with_what_is_no_digest_is_ignored(field, value):
    payload = base64.b64encode(json.dumps({"digest": "d", "label": "lie", field: value}).encode()).decode()
    assert answer(costly.slurm(**{"env.JOBFIT_HINT": f":{digest('solve')}.{payload}"})).fault == "invalid-hint"


def nextflow(process, stage="", files=None):
    text = f"#!/bin/bash\n### name: '{process}'\nnxf_stage() {{\n    true\n{stage}\n}}\nln -s /not/this one\n"
    return identity(text, "/w/ab/cd", files={"/w/ab/cd/.command.sh": "samtools index a.bam\n", **(files or {})})


def test_a_nextflow_module_is_one_family_in_any_workflow_and_in_a_trace():
    first, second = nextflow("RNA:QC:SAMTOOLS_INDEX (a:1)"), nextflow("DNA:SAMTOOLS_INDEX (b)")
    assert first.family == second.family == imported.family_of_step("OTHER:SAMTOOLS_INDEX")
    assert (first.in_workflow, first.digest == second.digest, first.variant == second.variant) == (True, False, False)
    assert first.family != nextflow("RNA:QC:SAMTOOLS_SORT (a)").family


def test_nextflows_inputs_are_what_it_stages():
    stage = "    rm -f a.bam\n    ln -s /d/a.bam a.bam\n    mkdir -p x && ln -s /d/b\\ c x/b\n    cp -fRL /d/e.fa e.fa"
    expected = ("/d/a.bam", "/d/b c", "/d/e.fa")
    assert nextflow("A", stage).inputs == expected
    assert nextflow("A", "    bash /w/.command.stage", {"/w/.command.stage": stage}).inputs == expected


SNAKEMAKE = (
    "python -m snakemake --snakefile /w/Snakefile --target-jobs 'trim:s=A' --allowed-rules trim {} --mode remote"
)


@pytest.mark.parametrize(
    "text",
    [
        SNAKEMAKE.format("--wait-for-files /w/.snakemake/tmp.ab12 in/a.fq /d/b.fq"),
        SNAKEMAKE.format("--wait-for-files '/w/.snakemake/tmp.ab12' 'in/a.fq' '/d/b.fq' '/w/.snakemake/conda/e_'"),
        "cd /w && " + SNAKEMAKE.format("--wait-for-files-file /w/.snakemake/tmp.ab12/list.txt"),
        '# properties = {"type": "single", "rule": "trim", "input": ["in/a.fq", "/d/b.fq"], "output": ["c.fq"]}\n'
        + "cd '/w' && "
        + SNAKEMAKE.format(""),
    ],
)
def test_snakemakes_inputs_are_what_it_waits_for(text):
    files = {"/w/.snakemake/tmp.ab12/list.txt": "/w/.snakemake/tmp.ab12\nin/a.fq\n/d/b.fq\n"}
    assert identity(text, files=files).inputs == ("/w/in/a.fq", "/d/b.fq")


def test_a_snakemake_rule_is_one_family_in_any_directory():
    text = SNAKEMAKE.format("")
    here, there, other = map(identity, (text, text.replace("/w/", "/elsewhere/"), text.replace("trim", "sort")))
    assert here.family == there.family != other.family


@pytest.mark.parametrize("root", ["/w/cromwell-executions", "/cromwell-executions"])
def test_cromwells_inputs_are_what_it_localises(root):
    call = "/Germline/6b86b273-ff34-4ce1-9d6b-804eff5a3f57/call-Sort/shard-0"
    here = f"/w/cromwell-executions{call}"
    files = {f"{here}/execution/script": f"#!/bin/bash\ntool I='{root}{call}/inputs/-1703/a.bam' b.bam\n"}
    assert identity(f"/bin/bash {here}/execution/script", files=files).inputs == (f"{here}/inputs/-1703/a.bam",)


def toil(name):
    return identity("exec _toil_worker CWLJob file:/p/store kind-CWLJob/instance-8k5mk5d3", name=name)


def test_the_jobs_of_a_cwl_scatter_are_of_one_kind():
    first, second = toil("toil_job_4_flow.align.0.bwa.cwl"), toil("toil_job_19_flow.align.12.bwa.cwl")
    assert (first.digest, first.label, first.unlearnable) == (second.digest, "toil flow.align.bwa.cwl", None)
    assert first.digest != toil("toil_job_5_flow.sort.0.samtools.cwl").digest


@pytest.mark.parametrize("name", ["toil_job_4", "toil_job_4_None", "toil_job_4_CWLJob"])
def test_a_cwl_job_with_no_name_is_not_learned(name):
    assert toil(name).unlearnable
