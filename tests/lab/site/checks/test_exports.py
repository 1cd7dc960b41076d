"""What a user tells jobfit through variables, under each way in which sbatch withholds them."""

import re

import pytest

from support import site

WAYS = {
    "none": "sbatch --export=NONE",
    "nil": "sbatch --export=NIL",
    "list": "sbatch --export=PATH,GIVEN=yes",
    "variable": "SBATCH_EXPORT=NONE sbatch",
    "directive": "sbatch",
    "file": "sbatch --export-file=given",
    "descriptor": "3<given sbatch --export-file=3",
    "pipe": "sbatch --export-file=<(cat given)",
    "file-and-none": "sbatch --export-file=given --export=NONE",
    "file-and-nil": "sbatch --export-file=given --export=NIL",
}
GIVEN = ("list", "file", "descriptor", "pipe")
JOB = 'echo "given=$GIVEN own=$OWN opt-out=$JOBFIT_OPT_OUT"; /bin/sleep 1'


@pytest.fixture(scope="module")
def signature():
    (taught,) = site.teach(("exported", "--mem=600", "sleep 1"))
    site.pin(taught, 100)
    return taught


def submit(way, variables, options=""):
    directory = site.HOME / "exports"
    site.script(directory / "job.sh", "#SBATCH --export=NONE\n" * (way == "directive") + JOB)
    (directory / "given").write_bytes(b"JOBFIT_HINT=\0GIVEN=yes\0")
    line = f"OWN=yes JOBFIT_SIGNATURE=exported {variables} {WAYS[way]} --parsable --mem=600 {options} job.sh"
    done = site.alice("bash", "-c", line, directory=directory)
    assert (done.returncode, done.stderr) == (0, ""), line
    return done.stdout.strip()


def test_the_users_variables_count_and_the_job_gets_only_what_was_exported(signature):
    directory = site.directory("exports")
    waiting = {way: submit(way, "JOBFIT_RERUN=yes", "--hold") for way in WAYS}
    shown = {way: site.root(f"scontrol show job {job}") for way, job in waiting.items()}
    assert [way for way, text in shown.items() if "MinMemoryNode=100M" not in text] == []
    site.root(f"scancel {' '.join(job for way, job in waiting.items() if way != 'file')}")
    site.root(f"scontrol release {waiting['file']}")
    spared = {way: submit(way, "JOBFIT_OPT_OUT=1") for way in WAYS}
    site.wait(waiting["file"], *spared.values())
    for way, job in spared.items():
        run, output = site.run_of(job), (directory / f"slurm-{job}.out").read_text()
        assert (way, run.signature, run.granted.reservation_mib) == (way, signature, 600)
        assert (way, output) == (way, f"given={'yes' * (way in GIVEN)} own= opt-out=\n")
    lowered = site.run_of(waiting["file"])
    assert (lowered.granted.reservation_mib, lowered.ceiling_mib) == (100, 600)
    decisions = [re.search(r"jobfit=(\w+)", text)[1] for text in shown.values()]
    assert all(site.job_histories(decision)[0].decision.context.may_requeue for decision in decisions)
