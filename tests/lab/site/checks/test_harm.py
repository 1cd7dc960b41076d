"""Ways in which a lowered job could be harmed on a site, other than by its own size."""

import re
import time
from pathlib import Path

import pytest

from support import site
from support.rig import wait_for

NEEDS = "workload hold 200 {} && echo done"


def reserved_mib(job):
    return int(site.show(job)["MinMemoryNode"].rstrip("M"))


@pytest.fixture(scope="module")
def lowered():
    """Held jobs that are lowered to a tenth of their need, all submitted before one has shown that need."""
    site.pin(*site.teach(("harm", "--mem=600", "sleep 1")), 20)
    where = site.directory("harm")
    path = site.script(where / "job", NEEDS.format("${1:-500}"), "harm")
    wanted = {"rotated": 1, "stranger": 1, "off": 1, "restored": 1, "stand-in": 1, "outage": 6}
    jobs = {
        name: [site.sbatch("--hold --mem=600", path, *["15000"] * (count > 1), directory=where) for _ in range(count)]
        for name, count in wanted.items()
    }
    assert all(reserved_mib(job) < 40 for each in jobs.values() for job in each)
    return jobs


def finishes(job):
    site.root(f"scontrol release {job} || true")
    site.wait(job)
    return (site.show(job)["JobState"], (site.HOME / f"harm/slurm-{job}.out").read_text()) == ("COMPLETED", "done\n")


def test_the_key_is_rotated_with_a_job_in_the_queue(lowered):
    assert "seals new tags. What was learned is kept." in site.root("jobfit rotate-key --wait 120")
    (job,) = lowered["rotated"]
    assert finishes(job)
    assert site.run_of(job).signature


def test_a_node_without_the_site_key_makes_none_and_still_keeps_the_ceiling(lowered):
    (job,) = lowered["stranger"]
    site.root("""
        systemctl stop jobfit-sidecar jobfit-submit.socket jobfit-submit jobfit-collector
        mkdir /root/keys; mv /var/lib/jobfit/private/{key,tag-keys} /root/keys
        mount -t tmpfs -o uid=jobfit,mode=700 unmounted /shared/jobfit
        systemctl start jobfit-sidecar""")
    try:
        assert finishes(job)
        assert site.root("find /shared/jobfit /var/lib/jobfit/private -name key") == ""
    finally:
        site.root("""
            umount /shared/jobfit; mv /root/keys/* /var/lib/jobfit/private; rmdir /root/keys
            systemctl start jobfit-submit jobfit-collector""")
    assert site.run_of(job).ceiling_mib == 600


def test_the_limits_service_stands_in_for_a_sidecar_that_is_stopped(lowered):
    site.root("systemctl stop jobfit-sidecar.socket jobfit-sidecar")
    try:
        assert finishes(*lowered["stand-in"])
    finally:
        site.root("systemctl start jobfit-sidecar")


def test_a_lowered_job_is_safe_after_jobfit_is_switched_off(lowered):
    site.root("jobfit off")
    try:
        assert finishes(*lowered["off"])
    finally:
        site.root("jobfit on")


def test_no_job_is_lost_with_the_nfs_server_stopped_and_the_sidecar_killed(lowered):
    jobs, stopped = lowered["outage"], time.monotonic()
    site.root("systemctl stop nfs-server")
    try:
        for job in jobs:
            site.root(f"scontrol release {job}")
            time.sleep(int(job) % 3 * 1.5)  # so that the kill meets jobs before, at and after their start
            site.root("systemctl kill --signal=KILL --kill-whom=main jobfit-sidecar || true")
            time.sleep(12)
        assert all(map(finishes, jobs))
        site.sbatch("--wrap true")
        time.sleep(max(stopped + 120 - time.monotonic(), 0))
    finally:
        site.root("systemctl start nfs-server")
    assert all(site.run_of(job).ceiling_mib == 600 for job in jobs)
    time.sleep(10)
    assert [len([job_history for job_history in site.job_histories(job) if job_history.run]) for job in jobs] == [
        1
    ] * len(jobs)


def test_off_with_restore_gives_a_waiting_job_its_request_back(lowered):
    (job,) = lowered["restored"]
    try:
        said = site.root("jobfit off --restore")
    finally:
        site.root("jobfit on")
    assert re.search(rf"^{job} +reservation \d+ MiB -> 600 MiB", said, re.M), said
    assert reserved_mib(job) == 600
    assert finishes(job)


def test_a_job_that_walks_a_mapped_file_is_given_room_for_it():
    site.root("head -c 100M /dev/zero >/var/tmp/walked")
    lesson = ("walker", "--mem=1000", "workload stream 1 /var/tmp/walked")
    site.teach(lesson)
    job = site.sbatch("--mem=1000", site.script(site.HOME / "walker", lesson[2], "walker"))
    site.wait(job)
    run = site.run_of(job)
    assert run.usage.demand_mib < 20 < 95 < run.usage.mapped_mib < run.granted.reservation_mib < 250
    assert run.usage.read_bytes < 10 << 20


def test_a_plain_srun_works_in_a_job_whose_cpus_were_changed():
    with site.policy("rules: [{max: {cpus: 2}, over_max: clamp}]"):
        job = site.sbatch("-c 4 --wrap 'srun printenv SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK'")
    site.wait(job)
    assert (site.HOME / f"slurm-{job}.out").read_text() == "2\ncpu=2\n"


def test_a_slurm_that_cannot_lower_a_running_job_is_not_asked_to():
    with site.shipped_policy("lean"):
        assert "cannot change their memory, which takes 26.05" in site.root("jobfit doctor || true")
        site.root(
            "install -D -o jobfit /dev/null /srv/shared/jobfit/following/wanted; chown -R jobfit /srv/shared/jobfit"
        )
        site.root("systemctl start jobfit-steward")
        try:
            wait_for(
                lambda: not Path("/srv/shared/jobfit/following/wanted").exists(), "the reports to be called off", 200
            )
        finally:
            site.root("systemctl stop jobfit-steward")


def test_the_stewards_update_leaves_a_qos_limit_in_force():
    work = "workload hold 60 1000"
    job = site.sbatch("--hold --qos=small --mem=500", site.script(site.HOME / "limited", work, "limited"))
    site.teach(("limited", "--mem=500", work))
    site.root("systemctl start jobfit-steward")
    try:
        wait_for(lambda: 60 < reserved_mib(job) < 500, "the resize", 200)
    finally:
        site.root("systemctl stop jobfit-steward")
    site.root(f"sacctmgr -i modify qos small set MaxTRESPerJob=mem=50; sleep 3; scontrol release {job}")
    wait_for(lambda: site.show(job)["Reason"] == "QOSMaxMemoryPerJob", "Slurm to hold it back", 60)
    site.root(f"scancel {job}")
