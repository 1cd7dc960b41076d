"""The job scripts that people write: cases/scripts.jsonl, and others of each of its kinds."""

import json
from dataclasses import replace

import pytest

from esub.pipeline import Pipeline
from esub.request import Work
from esub.settings import VERSION, Settings
from esub.signature import imported
from esub.signature.identify import identify
from esub.signature.recent import RecentIdentities
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.resources import UNKNOWN
from jobcore.site.model import Site
from jobfit import cli
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from support.deciding import ALICE, KEY, decide, knowing, policy_of
from support.rig import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/cases/scripts.jsonl").read_text().splitlines()]
RELEASED = [json.loads(line) for line in (ROOT / "tests/cases/previous-digests.jsonl").read_text().splitlines()]
FILES = {"/p/inner.sh": "#!/bin/bash\nsrun ./solve\n", "/p/split.sh": "#!/usr/bin/env -S bash -e\n./solve\n"}


def identity(text):
    return identify(Work(text, cwd="/p"), lambda path: FILES.get(path.replace("/./", "/")))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, tmp_path, monkeypatch, capsys):
    def explain(argv):
        assert cli.dispatch(["--state", str(tmp_path / "state"), *argv]) == 0
        return json.loads(capsys.readouterr().out)

    for name, text in case["files"].items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    shown = explain(case["argv"])
    for key, value in case["expect"].items():
        if key == "pair":
            assert shown["signature"] != explain(case["other_argv"])["signature"]
        elif value == {"present": True}:
            assert shown[key]
        elif key != "exit":
            part, _, field = key.rpartition(".")
            assert (shown[part] if part else shown)[field] == value


@pytest.mark.parametrize(
    "text",
    [
        "gap -q -o 4g {}.g",
        "stata-mp -b do {}.ado",
        "swipl -g main -s src/{}.prolog",
        "tool --data a.csv --script={}.zzz",
        "sage {0}.sage {0}.csv",
        "NAME={}; ncl $NAME.ncl",
        "srun -n 2 apptainer exec a.sif gp -q < {}.gp",
        "root -b -q {}/fit.C++",
        "xargs -P 4 -a {}.lst -I X sh -c X",
        "parallel :::: {}.cmds",
        "parallel < lists/{}",
        "python runner.py < {}.txt",
        "runner --job-file {}.txt",
        './prep; eval "$(sed -n "$SLURM_ARRAY_TASK_ID"p {}.txt)"',
        "./prep; F={}; eval `head -n 3 $F | tail -n 1`",
        './prep; eval "$(<{}.sh)"',
        "./prep; eval $(./make-command {})",
        "./prep; source <(sed -n 3p {}.txt)",
        "TASK_LIST={}.txt runner",
        "export SIM_INPUT={}.yaml; ./model",
        "ln -s ../cases/{} case; ./model",
        "ln -sf {}.nc input.nc; ./model",
        "ln -s {}.sage run.sage; sage run.sage",
        "C={}; mv $C/INCAR .; vasp",
        "cp -r /cases/{}/* .; mpirun ./model",
        "echo {} > case.txt; ./model",
        "echo 'grid = {}' >> settings; ./model",
        "echo {} | ./model",
        "printf '%s\\n' {} 3 | srun ./model",
        "{{ echo {}; echo 3; }} > input; ./model",
        "(echo {}; echo 3) | ./model",
        "sed -i s/CASE/{}/ namelist.input; ./model",
        "#!/bin/csh\nset case = {}\n./model $case",
    ],
)
def test_what_chooses_the_work_tells_it_apart(text):
    valley, globe = identity(text.format("valley")), identity(text.format("globe"))
    assert valley.digest != globe.digest
    assert valley.portable != globe.portable


@pytest.mark.parametrize("text", ["sage stage{}.sage", "echo {} >size; ./model", "echo nx={} >input; ./model"])
def test_a_number_that_chooses_the_work_tells_it_apart(text):
    assert identity(text.format(2)).digest != identity(text.format(8)).digest


@pytest.mark.parametrize(
    ("text", "values"),
    [
        *[
            (text, ("liver", "kidney"))
            for text in (
                "count {}.txt.gz",
                "count {0}.bam {0}.counts",
                "count a.bam --output {}.txt",
                "SAMPLE={}; count $SAMPLE.pileup",
                "ln -s /data/{}.fq reads.fq; align reads.fq",
                "cp /data/{0}.fq $TMPDIR; align $TMPDIR/{0}.fq",
                "./model; mv result /results/{}",
                "echo {}; ./model",
                "echo {} >>progress.log; ./model",
                "echo {} >&2 || exit; ./model",
                "./model; echo {} >done",
            )
        ],
        *[
            (text, (3, 41))
            for text in (
                "count input{}.txt",
                './prep; eval "$(sed -n {}p lines.txt)"',
                "solve case_{}.zzz",
                "ln -s cases/run{} case; ./model",
                "echo {} >seed; ./model",
                "SEED={}; echo $SEED | ./model",
            )
        ],
    ],
)
def test_a_sweep_stays_one_kind(text, values):
    assert len({identity(text.format(value)).digest for value in values}) == 1


@pytest.mark.parametrize("text", ["echo {} | ./model", "sage s{0}.sage {0}", "ln -s c{}.yaml c.yaml; ./model"])
def test_a_job_of_a_sweep_has_the_identity_that_it_has_alone(text):
    recent = RecentIdentities()
    for number in ("101", "102", "103", "128", "961", "063", "11", "12", "13"):
        work = Work(text.format(number), cwd="/p")
        assert recent.identify(work, {}.get, None, 1) == identify(work, {}.get)


@pytest.mark.parametrize(
    "line",
    [
        "R --version",
        "julia -v",
        "srun python3.11 -VV",
        "bash --version",
        "$CC --version",
        "matlab -nodisplay -help",
        "R --no-save --version",
        "foreach f ( $list )",
        "while ( $i < 3 )",
        "eval `modulecmd bash load gcc`",
        'eval "`tool init`"',
        "first=${names[@]: $N: 1}",
        "name=${NAME:-run $N}",
        "n=$[ $N - 1 ]",
        "list=${LIST//;/ $X}",
        "if ( $?SCRATCH ) echo set",
        "if ( $N == 1 ) echo one",
    ],
)
def test_a_harmless_line_does_not_keep_a_script_from_being_learned(line):
    found = identity(f"#!/bin/bash\n{line}\n./solve\n")
    assert (found.unlearnable, found.label, found.family) == (None, "solve", identity("./solve").family)


@pytest.mark.parametrize(
    "line",
    ["python -v", "bash -h", "$TOOL -v", "$TOOL --version x", "if ($TOOL); then ./solve; fi", "python --version"],
)
def test_what_may_run_anything_or_runs_nothing_is_still_not_learned(line):
    assert identity(line).unlearnable


@pytest.mark.parametrize(
    "text",
    [
        'cd "${SLURM_SUBMIT_DIR:-.}" || exit\n./inner.sh',
        "WORK=$LS_SUBCWD; cd /tmp; sh $WORK/inner.sh",
        "$PWD/inner.sh",
        "bash $(pwd)/inner.sh",
        "./split.sh",
        "#!/usr/bin/env -S LC_ALL=C bash -l\n./solve",
        "#!/bin/env -Sbash -e\n./solve",
        "#!  /bin/bash\n./solve",
    ],
)
def test_the_program_is_found(text):
    assert identity(text).label == "solve"


def test_an_input_is_found_in_the_directory_of_the_submission():
    assert identity("cd $SLURM_SUBMIT_DIR/run; solve a.dat").inputs == ("/p/run/a.dat",)


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["text"][-40:])
def test_the_digest_of_3b821ff_is_still_looked_up(case):
    found = identity(case["text"])
    assert (found.previous, found.earlier) == (case["digest"], case["earlier"])
    assert case["imported"] in imported.of_submission(Work(case["text"], cwd="/p"), found, None)


def decided_with(history, monkeypatch):
    """The decision on a job with three digests, each of which has the knowledge that `history` gives it."""
    monkeypatch.chdir("/")
    text = "solve --config a.yaml notes.txt"
    found = identify(Work(f"#!/bin/sh\n{text}\n", cwd="/"), {}.get)
    signatures = {name: imported.sign(getattr(found, name), KEY) for name in ("digest", "previous", "earlier")}
    known = {signatures[name]: replace(each, signature=signatures[name]) for name, each in history.items()}
    pipeline = Pipeline(Settings(VERSION, Site(), policy_of("default")), KEY, lambda _, name: known.get(name))
    submission = read_submission(["sbatch", "--mem=9000", "--wrap", text], Site(), {}, str)
    return submit(submission, plain_transport(pipeline, ALICE), dry=True).decision


@pytest.mark.parametrize(
    ("history", "mib"),
    [
        ({"previous": knowing(700), "earlier": knowing(900)}, 700),
        ({"previous": Knowledge("", estimates=(Estimate("default", 1, 500.0),)), "earlier": knowing(900)}, 900),
        ({"digest": knowing(500), "previous": knowing(700)}, 500),
        ({"digest": knowing(500), "previous": Knowledge("", pinned_mib=3000)}, 3000),
    ],
)
def test_runs_and_pins_of_a_former_signature_reach_the_job(history, mib, monkeypatch):
    assert decided_with(history, monkeypatch).outcome.granted.reservation_mib == pytest.approx(mib, abs=1)


@pytest.mark.parametrize(
    ("options", "cpus", "hosts", "mib"),
    [
        ("-N 2-8 -n 2", 2, 2, 2000),
        ("-N 4-8 -n 3 -c 2", 6, 3, 3000),
        ("-w n[1-3] -c 2", 6, 3, 3000),
        ("-N 2 --sockets-per-node=2 --cores-per-socket=4", 16, 2, 2000),
        ("-N 1 -B 2:3", 6, 1, 1000),
        ("-N 2 --cores-per-socket=4 -n 2", 2, 2, 2000),
        ("--gpus=8 --gpus-per-node=4 -c 2", 4, 2, 2000),
        ("-G 8 --gres=gpu:4 --gpus-per-task=2 -c 3", 12, 2, 2000),
        ("-N 2 --gpus-per-node=4 --gpus-per-task=1 -c 2", 16, 2, 2000),
        ("-G 4 --tres-per-task=gres/gpu=2", 2, UNKNOWN, UNKNOWN),
        ("-N 2-4 -G 2", 2, 2, 2000),
    ],
)
def test_nodes_and_tasks_are_adjusted_as_sbatch_does(options, cpus, hosts, mib):
    asked = decide(f"sbatch --mem=1000 {options} --wrap solve").decision.requested
    assert (asked.cpus, asked.hosts, asked.reservation_mib) == (cpus, hosts, mib)
