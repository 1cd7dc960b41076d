"""A job on several nodes needs on each of them what it held on the fullest."""

import json

import pytest

from jobcore.site.model import LsfSite, Site
from jobfit.cli import dispatch
from jobfit.logs.log import Log

GIB = 1024
HEADER = "JobID|User|JobName|State|Start|End|Elapsed|NCPUS|NNodes|NTasks|ReqMem|MaxRSS|AveRSS\n"
HOUR = "COMPLETED|2025-03-01T08:00:00|2025-03-01T09:00:00|01:00:00"


def jobs_of(tmp_path, text, site=None):
    (tmp_path / "log").write_text(text)
    return list(Log(tmp_path / "log", site or Site()))


def sacct(steps, memory="128G", job=1):
    """Return the rows of a job with 16 CPUs on 4 nodes. A step is its id, CPUs, nodes, tasks, MaxRSS and AveRSS."""
    rows = [f"{job}|ann|fit|{HOUR}|16|4||{memory}||\n"]
    return "".join(rows + ["{}.{}||x|{}|{}|{}|{}||{}|{}\n".format(job, name, HOUR, *rest) for name, *rest in steps])


@pytest.mark.parametrize(
    ("steps", "each_gib"),
    [
        ([("batch", 4, 1, 1, "30G", "")], 30),
        ([("batch", 4, "", 1, "30G", "")], 30),
        ([("batch", 4, 1, 1, "1G", ""), (0, 1, 1, 1, "12G", "")], 13),
        ([("batch", 4, 1, 1, "10G", ""), (0, 16, 4, 16, "1G", "1G")], 14),
        ([("batch", 4, 1, 1, "2G", ""), ("extern", 16, 4, 4, "1G", "1G")], 3),
        ([(0, 8, 2, 8, "2G", "2G")], 8),
        ([(0, 5, 4, 5, "2G", "2G")], 4),
        ([(0, 16, 4, 16, "17G", "2G")], 20),
        ([(0, 16, 4, "", "5G", "")], 5),
        ([(n, 4, 1, 1, "6G", "") for n in range(4)], 6),  # each takes all of a node's CPUs
        ([(n, 2, 1, 1, "6G", "") for n in range(4)], 12),
        ([(n, "", 1, 1, "6G", "") for n in range(4)], 24),
        ([("batch", 4, 1, 1, "20G", ""), (0, 4, 1, 1, "20G", "")], 32),  # a sum alone is never above the request
        ([("batch", 4, 1, 1, "40G", "")], 40),
    ],
)
def test_each_node_counts_as_the_fullest(tmp_path, steps, each_gib):
    (job,) = jobs_of(tmp_path, HEADER + sacct(steps))
    assert job.peak_mib == 4 * each_gib * GIB


def test_by_the_cpu_the_fullest_node_may_have_had_more_than_its_share(tmp_path):
    (job,) = jobs_of(tmp_path, HEADER + sacct([("batch", 13, 1, 1, "40G", "")], memory="8Gc"))
    assert job.peak_mib == 128 * GIB


def test_a_peak_in_the_jobs_own_row_is_that_of_one_node(tmp_path):
    (job,) = jobs_of(tmp_path, f"{HEADER}1|ann|fit|{HOUR}|16|4||128G|30G|\n")
    assert job.peak_mib == 120 * GIB


def test_json_counts_each_node_as_the_fullest(tmp_path):
    peak = [{"type": "mem", "count": 30 << 30}]
    step = {"step": {"id": "1.batch"}, "nodes": {"count": 1}, "tasks": {"count": 1}}
    job = {
        **{"job_id": 1, "state": {"current": ["COMPLETED"]}, "time": {"elapsed": 3600}, "allocation_nodes": 4},
        "required": {"CPUs": 16, "memory_per_node": 32 * GIB},
        "steps": [{**step, "tres": {"requested": {"max": peak, "total": peak}}}],
    }
    assert [each.peak_mib for each in jobs_of(tmp_path, json.dumps({"jobs": [job]}))] == [120 * GIB]


def test_imported_runs_that_filled_their_first_node_teach_that_for_every_node(tmp_path, capsys):
    runs = (sacct([("batch", 4, 1, 1, "30G", "")], job=n).replace("03-01", f"03-0{n}") for n in range(1, 7))
    (tmp_path / "log").write_text(HEADER + "".join(runs).replace("|ann|", "||"))
    state = ["--state", str(tmp_path / "state")]
    assert dispatch([*state, "import", str(tmp_path / "log")]) == 0
    capsys.readouterr()
    assert dispatch([*state, "cache", "list", "--json"]) == 0
    (signature,) = json.loads(capsys.readouterr().out)["signatures"]
    assert signature["estimates"][0]["demand_mib"] == 120 * GIB


BJOBS = "JOBID|STAT|JOB_NAME|RUN_TIME|SLOTS|MAX_MEM|MEMLIMIT|{}\n1|DONE|fit|3600 second(s)|8|20 Gbytes|8 G|{}\n"


@pytest.mark.parametrize(
    ("title", "cell", "is_weak"),
    [
        ("NEXEC_HOST", "2", True),
        ("NEXEC_HOST", "1", False),
        ("EXEC_HOST", "4*a:4*b", True),
        ("EXEC_HOST", "a:a", False),
        ("EFFECTIVE_RESREQ", "span[ptile=4]", True),
    ],
)
def test_lsfs_peak_of_several_hosts_is_not_learned_from(tmp_path, title, cell, is_weak):
    (job,) = jobs_of(tmp_path, BJOBS.format(title, cell))
    assert bool(job.doubt) == is_weak


@pytest.mark.parametrize(("per", "gib"), [("job", 8), ("task", 64), ("host", 16)])
def test_the_limit_that_bjobs_shows_is_multiplied_as_the_site_does(tmp_path, per, gib):
    (job,) = jobs_of(tmp_path, BJOBS.format("NEXEC_HOST", 2), Site(lsf=LsfSite(limit_per=per)))
    assert job.request.resources.limit_mib == gib * GIB


def test_a_step_whose_tasks_are_not_counted_is_not_learned_from(tmp_path):
    uncounted, counted = jobs_of(
        tmp_path, HEADER + sacct([(0, 16, 4, "", "5G", "")]) + sacct([(0, 16, 4, 4, "5G", "")], job=2)
    )
    assert (bool(uncounted.doubt), counted.doubt) == (True, None)
