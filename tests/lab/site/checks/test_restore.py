"""`jobfit off --restore JOBID`, run by a job's owner, who cannot enter the shared directory."""

from support import site

POLICY = """
rules:
  - {name: learned, reservation: predicted}
  - {name: small, match: {queue: both, granted: {memory: {max: 100MiB}}}, set: {queue: main}}
"""


def held(job):
    shown = site.show(job)
    return shown["MinMemoryNode"], shown["Partition"]


def test_an_owner_restores_an_element_and_then_its_array_and_a_stranger_cannot():
    site.pin(*site.teach(("restore", "--mem=600", "true")), 20)
    path = site.script(site.directory("restore") / "job", "true", "restore")
    with site.policy(POLICY):
        job = site.sbatch("--hold -a 1-3 -p both --mem=600", path)
        lowered = held(f"{job}_1")
        assert (int(lowered[0].rstrip("M")) < 100, lowered[1]) == (True, "main")
        assert "only its owner" in site.root(f"! as-user bob jobfit off --restore {job} 2>&1")
        done = site.alice("jobfit", "off", "--restore", f"{job}_2")
        assert (done.returncode, held(f"{job}_2"), held(f"{job}_3")) == (0, ("600M", "both"), lowered), done
        done = site.alice("jobfit", "off", "--restore", job)
        assert (done.returncode, held(f"{job}_1"), held(f"{job}_3")) == (0, ("600M", "both"), ("600M", "both")), done
        assert "set back to 600 MiB" in site.alice("jobfit", "why", f"{job}_2").stdout
    site.root(f"scancel {job}; test ! -e /var/lib/jobfit/off")
