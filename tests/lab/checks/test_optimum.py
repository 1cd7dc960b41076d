"""Below demand, on real swap."""

import pytest

from support.lab import actions, rusage
from support.rig import Rig, wait_for


def test_a_trial_that_goes_badly_is_lifted(rig, node, workload, tmp_path):
    environment = {"JOBFIT_SIGNATURE": "turns-hot"}

    def launch(hot_mib):
        submission = rig.bsub(
            "-q", "optimal", *rusage(100), workload, "paced", 24, 100, hot_mib, 50, environment=environment
        )
        return rig.dispatch(submission)

    runs = [rig.finish(job) for job in [launch(4) for _ in range(3)]]
    rig.wait_until_learned(runs[0].signature, 3)
    run = rig.finish(launch(24))
    assert "slowed the job by more than 20%" in actions(run, "cap-lifted")[0]
    assert run.usage.exit_code == 0


@pytest.mark.long
def test_profile_shows_where_swapping_starts_to_hurt(node, workload, tmp_path):
    with Rig(tmp_path) as own:
        limits = ("--limits", "30MiB,16MiB,7MiB", "--repeats", 2)
        (profile,) = own.json("profile", "--json", *limits, "--", workload, "paced", 24, 100, 8, 6)["profiles"]
    swapins = [point["delays"][0]["absolute_s"] for point in profile["points"]]
    assert (profile["swapping_starts_mib"], [point["runs"] for point in profile["points"]]) == (16, [2] * 4)
    assert swapins[0]["mean"] == swapins[1]["mean"] == 0
    assert swapins[3]["mean"] > swapins[2]["mean"]
    wait_for(lambda: not list(node.directory.glob("set-*")), "its cgroup to go")
