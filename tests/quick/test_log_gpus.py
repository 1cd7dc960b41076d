"""Each log that counts a job's GPUs is read for them, and so is each scheduler's list of nodes."""

import pytest

from jobcore.cost import Node
from jobcore.resources import ABSENT
from jobcore.site.model import Site
from jobfit.logs.asking import lsf, slurm
from jobfit.logs.log import Log

SACCT = "JobID|State|Elapsed|MaxRSS|NNodes|{}\n1|COMPLETED|10:00|1G|2|{}\n"
BJOBS = "JOBID|STAT|RUN_TIME|SLOTS|NEXEC_HOST|MAX_MEM|{}\n7|DONE|60 second(s)|4|2|2 Gbytes|{}\n"
BENCHMARK = "s\th:m:s\tmax_rss\tresources\n60\t0:01:00\t5\t{{'_cores': 1, {}}}\n"
LSB_ACCT = (
    '"JOB_FINISH" "10.108" 1700000900 5 1501 0 4 1700000000 0 0 1700000300 "ann" "gpu" "" "" "" "login" "/w" "" "" ""'
    f' "f" 0 2 "2*n1" "2*n2" 64 100.0 "" "./a" 0.1 0.1 3756 {"0 " * 16}"" "p" 0 1 "" "" 0 2048000 0 "" "" "" "" 0 "" 0'
    ' "select[ngpus>0] rusage[{}]" -1\n'
)


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (SACCT.format("ReqTRES|AllocTRES", "gres/gpu=1|gres/gpu:a100=8,gres/gpu=8,gres/gpumem=9"), 8),
        (SACCT.format("ReqTRES|AllocTRES", "gres/gpu:a=1,gres/gpu:b=2|"), 3),
        (SACCT.format("ReqGRES", "gpu:k80:2"), 4),
        (SACCT.format("ReqGRES|AllocGRES", "gpu:1|gpu:6"), 6),
        (SACCT.format("AllocTRES", "cpu=2"), ABSENT),
        (BJOBS.format("GPU_NUM", "3"), 3),
        (BJOBS.format("GPU_NUM", "-"), ABSENT),
        (BJOBS.format("EFFECTIVE_RESREQ", "rusage[ngpus_physical=2.00/host]"), 4),
        (LSB_ACCT.format("ngpus_physical=3.00/host"), 6),
        (LSB_ACCT.format("mem=5:ngpus_physical=1.00/task"), 4),
        ("peak_mib,elapsed_s,GPUs\n5,60,2\n", 2),
        ("peak_mib,elapsed_s,gpu\n5,60,gpu:v100:2\n", 2),
        ("peak_mib,elapsed_s,gpus\n5,60,0\n", ABSENT),
        ("task_id,process,realtime,peak_rss,accelerator\n1,A,60,5,2\n", 2),
        (BENCHMARK.format("'nvidia_gpu': 2"), 2),
        (BENCHMARK.format("'slurm_extra': '--gres=gpu:a100:4'"), 4),
    ],
    ids=lambda _: "",
)
def test_a_jobs_gpus_are_a_total_over_its_hosts(tmp_path, text, gpus):
    (tmp_path / "log").write_text(text)
    assert [job.request.resources.gpus for job in Log(tmp_path / "log", Site())] == [gpus]


def test_slurms_nodes_have_their_gpus(monkeypatch):
    listed = "cpu n1 64 9000 (null)\ngpu g1 32 8000 gpu:a100:3(S:0,1),gpu:t4:1,mps:400\n"
    monkeypatch.setattr(slurm, "_output", lambda site, program, *_: listed if program == "sinfo" else "")
    nodes = slurm.ask_nodes(Site())
    assert (nodes.usual, nodes.of_queue["gpu"], nodes.of("g1.lab", "cpu").gpus) == ((64, 9000, 0), (32, 8000, 4), 4)


@pytest.mark.parametrize(
    ("listing", "gpus"),
    [("HOST_NAME gpu_id gpu_model\ng1.lab 0 A100\n       1 A100\nn1 - -\n", 2), (None, 0)],
    ids=["IBM", "Volclava"],
)
def test_lsfs_hosts_have_their_gpus_where_it_lists_them(monkeypatch, listing, gpus):
    hosts = "HOST_NAME ncpus maxmem\ng1.lab 32 8000M\nn1 16 8000M\n"
    monkeypatch.setattr(lsf, "output_of", lambda *words, **_: listing if "-gpu" in words else hosts)
    assert lsf.ask_nodes(Site()).sizes == {"g1": Node(32, 8000, gpus), "n1": Node(16, 8000)}
