"""Below demand, on real swap."""

import subprocess
import time

from support.lab import actions, rusage
from support.rig import Rig, wait_for


def test_a_cold_job_gets_below_its_demand_and_spares_an_unmanaged_neighbour(rig, node, workload, figure):
    job = (*rusage(100), workload, "paced", 48, 100, 12, 60)
    runs = [rig.finish(process) for process in [rig.launch("-q", "optimal", *job) for _ in range(3)]]
    for count in (3, 4):
        rig.wait_until_learned(runs[0].signature, count)
        runs.append(rig.run("-q", "optimal", *job))
        assert "as a trial" in actions(runs[-1], "resident-cap")[0]
    rig.wait_until_learned(runs[0].signature, 5)
    submissions = [rig.bsub("-q", "settled", *job) for _ in range(4)]
    reservation = int(submissions[0].modify["LSB_SUB_RES_REQ"].removeprefix("rusage[mem=").rstrip("]"))
    assert 12 < reservation < 48

    def neighbour_s(others):
        (node.directory / "stranger").mkdir(exist_ok=True)
        script = f"echo $$ >{node.directory}/stranger/cgroup.procs; exec {workload} paced 40 100 40 110"
        start, stranger = time.monotonic(), subprocess.Popen(["sh", "-c", script])
        time.sleep(1)
        jobs = [rig.dispatch(submission) for submission in others]
        stranger.wait()
        return time.monotonic() - start, [rig.finish(job) for job in jobs]

    with_room_s, _ = neighbour_s(submissions)
    node.resize(4 * reservation + 40 + 8)  # packed by reservation, with a little for page tables
    packed_s, packed = neighbour_s(submissions)
    figure(
        f"{reservation} MiB for a demand of 48; the neighbour took {packed_s:.1f} s, and {with_room_s:.1f} with room"
    )
    assert all("since the node is nearly full" in actions(run, "resident-cap")[0] for run in packed)
    assert packed_s <= 1.25 * with_room_s


def test_a_trial_that_goes_badly_is_lifted(rig, node, workload, tmp_path):
    environment = {"JOBFIT_SIGNATURE": "turns-hot"}

    def launch(hot_mib):
        submission = rig.bsub(
            "-q", "optimal", *rusage(100), workload, "paced", 48, 100, hot_mib, 40, environment=environment
        )
        return rig.dispatch(submission)

    runs = [rig.finish(job) for job in [launch(8) for _ in range(3)]]
    rig.wait_until_learned(runs[0].signature, 3)
    run = rig.finish(launch(48))
    assert "slowed the job by more than 50%" in actions(run, "cap-lifted")[0]
    assert run.usage.exit_code == 0


def test_tune_finds_caches_and_reuses_a_reservation_below_demand(node, workload, tmp_path, figure):
    options = ("tune", "--json", "--jobs", "jobs", "--node-memory", "60MiB", "--slots", 4, "--memory", "30MiB")
    with Rig(tmp_path, site={"server_types": {"default": {"price_per_hour": 3.6}}}) as own:
        (tmp_path / "jobs").write_text(f"echo ran >>log; {workload} paced 24 100 4 70\n" * 10)
        first = own.json(*options)
        (tmp_path / "jobs").write_text(f"echo ran >>log; {workload} paced 24 100 4 70\n" * 4)
        second = own.json(*options)
    figure(f"batches {[(b['parallelism'], b['elapsed_s']) for b in first['batches']]}, {first['saving_per_1000_runs']}")
    assert (first["r_opt_mib"], first["parallelism"], first["cached"]) == (15, 4, False)
    assert first["saving_per_1000_runs"]["money"] > 0
    assert (second["r_opt_mib"], second["batches"], second["cached"]) == (15, [], True)
    assert (tmp_path / "log").read_text() == "ran\n" * 14


def test_profile_shows_where_swapping_starts_to_hurt(node, workload, tmp_path):
    with Rig(tmp_path) as own:
        limits = ("--limits", "30MiB,16MiB,7MiB", "--repeats", 2)
        (profile,) = own.json("profile", "--json", *limits, "--", workload, "paced", 24, 100, 8, 6)["profiles"]
    swapins = [point["delays"][0]["absolute_s"] for point in profile["points"]]
    assert (profile["swapping_starts_mib"], [point["runs"] for point in profile["points"]]) == (16, [2] * 4)
    assert swapins[0]["mean"] == swapins[1]["mean"] == 0
    assert swapins[3]["mean"] > swapins[2]["mean"]
    wait_for(lambda: not list(node.directory.glob("set-*")), "its cgroup to go")
