"""What LSF says of its queues, hosts and settings, and how a rewritten job stays within that."""

from dataclasses import replace

import pytest

from esub.checkup import check_limits
from esub.decision import recorded
from esub.decision.job_bounds import bounds_of
from esub.lsf.checkup import check_hooks, check_section
from esub.lsf.queue import parse_entry
from esub.request import Submitter
from esub.scheduler.cluster_watch import ClusterWatch, ask_and_apply
from esub.settings import VERSION, Settings
from jobcache.learning.cpus import CpuNeed
from jobcore.schedulers import lsf_configuration
from jobcore.site.cluster import LsfConfig
from jobcore.site.model import LsfSite, Site
from jobcore.site.paths import Places
from support import lsf_listings
from support.deciding import decide, knowing, policy_of
from support.lsf_listings import IBM, STARTER, hosts, profile, queue
from support.rig import ROOT

SERIAL = knowing(1000, elapsed_s=100, cpu_need=CpuNeed(5, steady_extras=()))
LEAN = "rules: [{name: lean, reservation: predicted, cpus: predicted}]"
EIGHT = "-n 8 -R 'span[hosts=1] rusage[mem=8000]'"
PLAIN = "/x/jobstarter --attach $$; %USRCMD"
PER_TASK = {"bparams -a": "RESOURCE_RESERVE_PER_TASK = Y\n"}
CGROUPS = 'LSF_UNIT_FOR_LIMITS=MB\nLSB_RESOURCE_ENFORCE="cpu memory"\n'
MIXED = hosts(small1=(4, "15.6G"), small2=(4, "15.6G"), large=(64, "1T"))


@pytest.fixture
def lsf(tmp_path, monkeypatch):
    """Return a function from LSF's answers to the site, as a service would have it."""

    def ask(queues=queue(), answers=None, site=Site(), **options):  # noqa: B008
        told = {**IBM, **hosts(large=(64, "1T")), "bqueues -l": queues, **(answers or {})}
        lsf_listings.install(tmp_path / "lsf", monkeypatch, told, **options)
        return ask_and_apply(Settings(VERSION, site, policy_of("default"))).site

    return ask


def written(site, options, policy=LEAN, knowledge=SERIAL, **more):
    """Return the tasks, the requirement and the limit that the esub writes, with None for what it leaves."""
    edits = decide(f"bsub {options} solve", policy, site, knowledge, **more).edits
    return tuple(edits.get(f"LSB_SUB_{name}") for name in ("NUM_PROCESSORS", "RES_REQ", "RLIMIT_RSS"))


def reserving(tasks, mib, limit=None):
    return tasks and str(tasks), mib and f"span[hosts=1] rusage[mem={mib}]", limit


UNCHANGED = reserving(None, None)


def test_the_queues_that_volclava_prints_are_read(lsf):
    cluster = lsf((ROOT / "tests/cases/lsf-captures/bqueues-l.txt").read_text()).cluster("lsf")
    many = cluster.queues_by_name["many"]
    assert {bound.name.split()[0]: (bound.least, bound.most) for bound in many.bounds} == {
        **{"PROCLIMIT": (2, 6), "RES_REQ": (None, 300), "MEMLIMIT": (None, 16000), "RUNLIMIT": (None, 3600)},
        **{"QJOB_LIMIT": (None, 6), "UJOB_LIMIT": (None, 5)},
    }
    assert (many.default_tasks, many.default_walltime_s, many.default_limit_mib) == (4, 600, 1)
    assert [each.name for each in cluster.queues if each.default] == ["normal"]
    assert [each.unread for each in (cluster, *cluster.queues) if each.unread] == []


@pytest.mark.parametrize(
    ("lines", "options", "expected"),
    [
        ("", EIGHT, reserving(1, 1000)),
        (" TASKLIMIT\n 4 4 16", EIGHT, reserving(4, 1000)),
        (" TASKLIMIT\n 4 16", EIGHT, reserving(4, 1000)),
        (" TASKLIMIT\n 8", EIGHT, reserving(1, 1000)),
        (" TASKLIMIT\n 7", EIGHT, UNCHANGED),
        (" TASKLIMIT\n 9 16", EIGHT, UNCHANGED),
        (" CPULIMIT RUNLIMIT PROCLIMIT\n 9.0 min of a 600.0 min of host_9 2 4 8", f"-W 9 {EIGHT}", reserving(2, 1000)),
        ("JOB_SIZE_LIST: 8 16", EIGHT, reserving(None, 1000)),
        ("JOB_SIZE_LIST: 16 3 8", EIGHT, reserving(3, 1000)),
        ("JOB_SIZE_LIST: 1 16", EIGHT, UNCHANGED),
        ("RESRSV_LIMIT:  [swp=1,2] [mem=2000,8000]", EIGHT, reserving(1, 2000)),
        ("RESRSV_LIMIT:  [mem=2G,8G]", EIGHT, reserving(1, 2048)),
        ("RESRSV_LIMIT:  [mem=7999]", EIGHT, UNCHANGED),
        ("RESRSV_LIMIT:  [mem=9000,10000]", EIGHT, UNCHANGED),
        ("RESRSV_LIMIT:  [mem=600]", "", (None, "rusage[mem=600]", None)),
        ("RES_REQ:  rusage[mem=7999]", EIGHT, UNCHANGED),
        ("RES_REQ:  rusage[mem=200]\nRESRSV_LIMIT:  [mem=8000]", EIGHT, reserving(1, 1000)),
        (" RUNLIMIT\n 60.0 min", f"-W 61 {EIGHT}", UNCHANGED),
        (" RUNLIMIT\n 60.0 min", EIGHT, UNCHANGED),
        (" RUNLIMIT\n 60.0 min", f"-W 31 {EIGHT}", UNCHANGED),
        (" RUNLIMIT\n 60.0 min", f"-W 30 {EIGHT}", reserving(4, 1000)),
        (" RUNLIMIT\n 60.0 min", f"-W 7 {EIGHT}", reserving(1, 1000)),
        ("DEFAULT LIMITS:\n RUNLIMIT\n 3.0 min\nMAXIMUM LIMITS:\n RUNLIMIT\n 60.0 min", EIGHT, reserving(1, 1000)),
        (" CORELIMIT MEMLIMIT\n 0 M 15.6 G", f"-M 16000 {EIGHT}", reserving(1, 1000)),
        (" CORELIMIT MEMLIMIT\n 0 M 15.6 G", f"-M 16100 {EIGHT}", UNCHANGED),
        (" MEMLIMIT\n plenty", EIGHT, UNCHANGED),
        ("RES_REQ:  rusage[mem=(9000 100):duration=(5)]", EIGHT, UNCHANGED),
    ],
)
def test_a_job_stays_on_its_side_of_each_limit(lsf, lines, options, expected):
    assert written(lsf(queue(lines)), options) == expected


@pytest.mark.parametrize(
    ("slots", "lowered"),
    [("8 8 - 8", True), ("7 - - -", False), ("- 7 - -", False), ("- - - 7", False), ("- - 0.1 -", False)],
)
def test_the_slots_of_a_queue_bound_a_job(lsf, slots, lowered):
    assert written(lsf(queue(slots=slots)), EIGHT) == (reserving(1, 1000) if lowered else UNCHANGED)


def test_the_slots_of_a_user_and_of_their_groups_bound_a_job(lsf):
    site = lsf(
        answers={"busers all": "USER/GROUP JL/P MAX NJOBS\ndefault - 7 -\nstudents - 4 0\nbob - 9 0\ncarol - - 0\n"}
    )
    lowered = [
        user for user in ("alice", "bob", "carol", "dan") if written(site, EIGHT, submitter=Submitter(9, user))[0]
    ]
    assert lowered == ["carol"]


def test_fewer_tasks_never_take_an_amount_for_each_past_the_queues_maximum(lsf):
    assert written(lsf(queue(" MEMLIMIT\n 16000 M"), conf=CGROUPS), f"-M 8000 {EIGHT}") == reserving(4, 1000, "16000")
    site = lsf(queue("RES_REQ:  rusage[mem=400]"), PER_TASK)
    assert written(site, "-n 8 -R 'span[hosts=1] rusage[mem=400]'") == reserving(3, 334)


def test_an_application_profile_bounds_its_jobs_for_the_steward_too(lsf):
    profiles = {"bapp -l": profile("cfd", " TASKLIMIT\n 4 16") + profile("eda", "JOB_SIZE_LIST: 2 8")}
    site = lsf(answers=profiles)
    assert [written(site, f"{app} {EIGHT}")[0] for app in ("", "-app cfd", "-app eda", "-app new")] == [
        "1",
        "4",
        "2",
        None,
    ]
    restored, _ = recorded.restore(decide(f"bsub -app cfd {EIGHT} solve", LEAN, site).decision, site)
    assert [bound.name for bound, _ in bounds_of(restored, site).bounds] == ["TASKLIMIT of application cfd"]
    assert written(lsf(answers={**profiles, "bparams -a": "DEFAULT_APPLICATION = cfd"}), EIGHT)[0] == "4"


@pytest.mark.parametrize(
    ("requirement", "options", "asked", "expected"),
    [
        ("rusage[mem=200]", "", 200, None),
        ("rusage[mem=200]", "-M 4000", 200, None),
        ("select[linux] rusage[mem=4000:duration=10]", "", 4000, "rusage[mem=1000]"),
        ("rusage[mem=4000]", "-R 'select[linux] rusage[lic=1]'", 4000, "select[linux] rusage[mem=1000:lic=1]"),
        ("rusage[mem=2G/task]", "-n 2", 4096, "rusage[mem=500MB/task]"),
        ("rusage[mem=200]", "-app big", 5000, None),
    ],
)
def test_the_queues_reservation_is_the_request_of_a_job_that_names_none(lsf, requirement, options, asked, expected):
    site = lsf(queue(f"RES_REQ:  {requirement}"), {"bapp -l": profile("big", "RES_REQ: rusage[mem=5000]")})
    record = decide(f"bsub {options} solve", "default", site, SERIAL).decision
    assert (record.requested.reservation_mib, "memory" in record.given) == (asked, "-M" in options)
    assert written(site, options, "default")[1] == expected


def test_the_queues_tasks_and_span_count_as_the_jobs_own(lsf):
    site = lsf(queue(" TASKLIMIT\n 2 4 8\nRES_REQ:  span[hosts=1]"), PER_TASK)
    assert decide("bsub -R rusage[mem=2000] solve", LEAN, site).decision.requested.reservation_mib == 8000
    assert written(site, "-R rusage[mem=2000]") == ("2", "rusage[mem=500] span[hosts=1]", None)


def test_the_steward_sees_the_queues_reservation_of_a_waiting_job():
    shown = (
        "Job <7>, User <root>, Project <default>, Status <PEND>, Queue <q>, Command <solve>\n"
        "Sat Jan  2 12:28:26: Submitted from host <node1>, CWD </tmp>, Requested Resources <select[cs]>;\n"
        " Combined: select[(cs) && (type == local)] order[r15s:pg] rusage[mem=0.50]\n"
    )
    assert parse_entry(shown).memory == "select[cs] rusage[mem=0.5]"


def test_lowering_never_changes_which_of_several_queues_takes_a_job(lsf):
    site = lsf(
        queue("RES_REQ:  rusage[mem=4000]") + queue(name="long") + queue("RESRSV_LIMIT: [mem=1500,9000]", "wide")
    )
    assert written(site, f"-q 'q long' {EIGHT}") == UNCHANGED
    assert written(site, "-q 'q long'") == UNCHANGED
    assert written(site, f"-q 'long wide' {EIGHT}") == reserving(1, 1500)


@pytest.mark.parametrize(
    ("on", "options", "expected"),
    [
        ("all", "-R rusage[mem=100000]", "select[maxmem>=100000] rusage[mem=1000]"),
        ("all", "-R 'select[a||b] rusage[mem=100000]'", "select[(a||b) && maxmem>=100000] rusage[mem=1000]"),
        ("all", "-R 'select[maxmem>200G] rusage[mem=100000]'", "select[maxmem>200G] rusage[mem=1000]"),
        ("all", "-n 8 -R rusage[mem=100000]", "select[maxmem>=100000] rusage[mem=1000]"),
        ("all", "-R rusage[mem=15000]", "rusage[mem=1000]"),
        ("all", "-M 100000", "rusage[mem=1000]"),
        ("all", "-R rusage[mem=2000000]", "select[maxmem>=2000000] rusage[mem=2000000]"),
        ("little/+1", "-R rusage[mem=100000]", "select[maxmem>=100000] rusage[mem=100000]"),
        ("every/ ~large", "-R rusage[mem=100000]", "select[maxmem>=100000] rusage[mem=100000]"),
        ("small1+2 others", "-R rusage[mem=100000]", "select[maxmem>=100000] rusage[mem=1000]"),
    ],
)
def test_a_lowered_job_is_kept_off_hosts_smaller_than_its_request(lsf, on, options, expected):
    assert written(lsf(queue(on=on), MIXED), options)[1] == expected


def test_a_host_that_is_down_may_be_small_and_one_with_no_slots_does_not_count(lsf):
    down, master = hosts(large=(64, "1T"), down=(64, "-")), hosts(large=(64, "1T"), master=(0, "2G"))
    assert written(lsf(answers=down), "-R rusage[mem=8000]")[1] == "select[maxmem>=8000] rusage[mem=1000]"
    assert written(lsf(answers=master), "-R rusage[mem=8000]")[1] == "rusage[mem=1000]"


def test_a_job_keeps_more_tasks_than_a_host_that_is_too_small_has_slots(lsf):
    assert written(lsf(answers=MIXED), EIGHT) == reserving(5, 1000)
    assert written(lsf(answers=MIXED), "-n 65 -R 'span[hosts=1] rusage[mem=8000]'") == UNCHANGED


def test_a_job_that_reserves_nothing_never_gets_more_than_its_host_has_free(lsf):
    site = lsf(answers=hosts(only=(8, "10000M")))
    assert written(site, "", knowledge=knowing(11000))[1] == "rusage[mem=8000]"


def test_a_limit_that_the_policy_sets_or_strips_loses_no_job(lsf):
    site = lsf(
        queue("DEFAULT LIMITS:\n MEMLIMIT\n 4000 M\nMAXIMUM LIMITS:\n MEMLIMIT\n 9000 M\nRESRSV_LIMIT: [mem=2000]")
    )
    strip = "rules: [{name: r, memory_limit: strip}]"
    assert written(site, "-M 8000", strip) == (None, "rusage[mem=2000]", None)
    assert written(site, "-M 3000", strip)[2] == "SUB_RESET"
    assert written(site, "-M 3000", "rules: [{name: r, memory_limit: 20GiB}]")[2] == "9000"


def test_lsfs_unit_and_bases_take_the_place_of_those_in_site_yaml(lsf):
    site = lsf(answers={**PER_TASK, **MIXED}, conf="LSF_UNIT_FOR_LIMITS=GB\nLSB_BSUB_PARSE_SCRIPT=Y\n")
    assert site.lsf == LsfSite("GB", "task", parses_scripts=True)
    requirement = written(site, "-n 2 -R 'span[hosts=1] rusage[mem=50]'", "default")[1]
    assert requirement == "select[maxmem>=100] span[hosts=1] rusage[mem=0.5]"
    notes = [each.text for each in check_section(Site(lsf=LsfSite("TB")), LsfConfig("GB", True)) if each.level != "ok"]
    assert notes == ["site.yaml has lsf.unit: TB, but LSF has GB, which counts"]


def test_a_job_on_several_hosts_reserves_its_amount_on_each(lsf):
    asked = decide("bsub -n 8 -R 'span[ptile=2] rusage[mem=1000]' solve", site=lsf()).decision.requested
    assert (asked.hosts, asked.reservation_mib) == (4, 4000)


def test_doctor_refuses_a_starter_line_that_measures_only_a_first_command():
    conf = {"LSB_ESUB_METHOD": "jobfit", "LSB_SUB_COMMANDNAME": "Y"}
    queues = queue() + queue(name="old", starter="/x/jobstarter") + queue(name="new", starter=PLAIN)
    found = [(each.level, each.text[:18]) for each in check_hooks(conf, queues)]
    assert found == [("problem", "queue old measures"), ("note", "queue new cannot s")]


@pytest.mark.parametrize(
    ("starter", "of_profile", "expected"),
    [
        (STARTER, "", reserving(1, 1000)),
        (PLAIN, "", reserving(None, 1000)),
        ("", "", UNCHANGED),
        ("", STARTER, reserving(1, 1000)),
        (STARTER, "/site/wrapper", UNCHANGED),
        ("/site/wrapper", "", UNCHANGED),
        ("/opt/jobfit/hooks/jobstarter --", "", reserving(None, 1000)),
    ],
)
def test_a_job_is_lowered_only_as_far_as_its_starter_makes_that_harmless(lsf, starter, of_profile, expected):
    site = lsf(queue(starter=starter), {"bapp -l": profile("a", of_profile and f"JOB_STARTER: {of_profile}")})
    assert written(site, f"-app a {EIGHT}") == expected


@pytest.mark.parametrize(
    ("options", "policy", "slots"),
    [
        (EIGHT, LEAN, "8"),
        (EIGHT, "default", None),
        (EIGHT, f"mode: shadow\n{LEAN}", None),
        ("-n 8 -R 'span[ptile=2] rusage[mem=8000]'", LEAN, None),
        ("-n 4 -R 'span[hosts=1] affinity[core(2)] rusage[mem=8000]'", LEAN, None),
    ],
)
def test_only_a_job_that_may_get_fewer_slots_carries_its_own_number(lsf, options, policy, slots):
    assert decide(f"bsub {options} solve", policy, lsf(), SERIAL).environment.get("JOBFIT_SLOTS") == slots


@pytest.mark.parametrize("where", ["conf/one/configdir", "live/lsbatch/one/configdir"])
def test_where_lsf_does_not_answer_its_files_are_read_with_what_they_include(lsf, tmp_path, where):
    for directory, text in {"conf/one/configdir": "", where: f'#INCLUDE "{tmp_path}/common"\n'}.items():
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "lsb.params").write_text(text)
    (tmp_path / "common").write_text("RESOURCE_RESERVE_PER_TASK=Y # for all\n")
    lsf(answers={"bparams -a": ""}, conf=f"LSB_CONFDIR={tmp_path}/conf\nLSF_LIVE_CONFDIR={tmp_path}/live\n")
    assert lsf_configuration.for_logs(Site()).lsf == replace(LsfSite("KB", "task"), parses_scripts=False)
    assert lsf_configuration.for_logs(Site(lsf=LsfSite("GB"))).lsf == LsfSite("GB")


@pytest.mark.parametrize("query", [*IBM, "lshosts -w", "bhosts -w -X", "bqueues -l"])
def test_with_any_answer_missing_nothing_is_lowered_and_doctor_says_why(lsf, query):
    site = lsf(answers={query: ""})
    (finding,) = check_limits(site)
    assert (written(site, EIGHT), finding.level) == (UNCHANGED, "problem")
    assert (f"`{query.removesuffix(' -a')}" in finding.text, "jobfit install lsf" in finding.remedy) == (True, True)


def test_doctor_names_a_queue_whose_limits_cannot_be_read(lsf):
    site = lsf(queue() + queue(" MEMLIMIT\n plenty", "odd"))
    (said,) = [each.text for each in check_limits(site) if each.level == "problem"]
    assert (written(site, EIGHT), 'limits of queue odd: MEMLIMIT is "plenty"' in said) == (reserving(1, 1000), True)


def test_a_service_that_finds_no_lsf_lowers_no_job_from_a_real_bsub():
    assert written(Site(), EIGHT, environment={"LSF_ENVDIR": "/opt/lsf/conf"}) == UNCHANGED
    assert written(Site(), EIGHT) == reserving(1, 1000)


def test_a_service_keeps_lsfs_unit_while_lsf_is_down(lsf, tmp_path):
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    lsf(conf="LSF_UNIT_FOR_LIMITS=GB\n")
    watch = ClusterWatch(places, Site())
    watch.poll(Site())
    lsf(answers={"lsid": ""})
    for _ in range(2):
        watch._due = 0
        watch.poll(Site())
    site = watch.apply(Settings(VERSION, Site(), policy_of("default"))).site
    assert (site.lsf.unit, bool(site.cluster("lsf").unread)) == ("GB", True)


def test_in_shadow_mode_a_job_gets_neither_a_select_nor_its_queues_defaults_written(lsf):
    site = lsf(queue(" TASKLIMIT\n 2 8\nRES_REQ:  rusage[mem=100000]"), MIXED)
    assert written(site, "", f"mode: shadow\n{LEAN}") == UNCHANGED
