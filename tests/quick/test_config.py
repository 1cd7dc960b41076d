"""Policy and site files: read as the admin meant, or refused with file, line, cause and remedy."""

import codecs

import pytest

from esub.policy.loader import load_policy
from esub.settings import Sources, load_compiled, save_compiled
from jobcore.errors import InputError
from jobcore.site.loader import load_site
from jobcore.site.model import Site
from support.rig import ROOT


@pytest.fixture
def read(tmp_path):
    def load(text, reader=load_policy):
        (tmp_path / "policy.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return reader(tmp_path / "policy.yaml")

    return load


def rule(*lines):
    return "rules:\n  - name: sweeps\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("size", ["4G", "4 GB", "4gib", "4096MiB", "4Gi", "'4 g'", "0.00390625T"])
def test_sizes(read, size):
    assert read(rule(f"reservation: {size}")).rules[0].actions.reservation == 4096


@pytest.mark.parametrize("time", ["12:00:00", "0-12", "12h", "720 min", "11h 60m", "0.5 days", "0-12:00:00"])
def test_durations(read, time):
    assert read(rule("max:", f"  walltime: {time}")).rules[0].actions.max_walltime_s == 43200


def test_no_and_off_mean_what_the_admin_meant(read):
    policy = read("mode: no\n" + rule("match: {queue: no, interactive: no}", "mode: off"))
    assert (policy.mode, policy.rules[0].mode) == ("off", "off")
    assert (policy.rules[0].match.queue, policy.rules[0].match.interactive) == (("no",), False)


def test_a_file_saved_on_windows_reads_the_same(read):
    text = (ROOT / "policies/teras.yaml").read_text()
    for saved in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16"), f"---\n{text}...\n"):
        assert read(saved).version == read(text).version


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rule("reservaton: optimal"), ':3: rule "sweeps": unknown key "reservaton"; did you mean "reservation"?'),
        (
            rule("reservation: optimum"),
            ':3: rule "sweeps": reservation: "optimum" is not allowed here; did you mean "optimal"?',
        ),
        (rule("reservation: keep", "reservation: strip"), ':4: duplicate key "reservation", first given on line 3'),
        (
            rule("max: {walltime: 1:30}"),
            "is ambiguous: hours:minutes to LSF, minutes:seconds to Slurm; write 1h30m or 1m30s",
        ),
        (rule("max: {walltime: 90}"), '"90" has no unit'),
        (rule("reservation: 4000"), "write 4000MiB or 4000GiB"),
        (rule("reservation: 1,5G"), "could mark decimals or thousands"),
        (rule("reservation: 0G"), "no limit"),
        (rule("max: {cpus: -1}"), "not a whole number above 0"),
        (rule("reservation:"), "the value is missing"),
        (rule("match:", "reservation: keep"), "every job would match"),
        (rule("match:", "  queue: a, b", "reservation: keep"), "for several, write [a, b]"),
        (rule("match:", "  name: *sweep"), ':4: "*sweep" names no anchor; put a pattern that starts with * in quotes'),
        (rule("match: {queue: \u201cshort\u201d}"), ":3: U+201C is a typographic quote"),
        (rule("environment: {A: '{job}'}"), 'unknown placeholder "{job}"'),
        (rule("environment: {A: 'say \"x\"'}"), "LSF cuts a value at a double quote"),
        (rule("over_max: clamp", "reservation: keep"), 'add "max" here'),
        (rule("mode: !!python/object:os.system x"), "is a YAML tag"),
        (rule(), "it does nothing"),
        (rule("mode: off") + "  - {name: sweeps, mode: off}\n", ':4: rule "sweeps" is already defined on line 2'),
        ("rules:\n\t- name: a\n", "indent with spaces, not tabs"),
        ("rules: [\n", "not valid YAML"),
        ("mode: off\n---\nmode: shadow\n", "a second YAML document"),
        ("# nothing\n", "the policy is empty"),
        (b"mode: off\n# caf\xe9\n", ":2: this is not UTF-8"),
        (b"mode: off\n\0\n", ":2: a control character"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("rules: " + "[" * 500_000, "nested more than 12 deep"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "more than 200000 values",
        ),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_wrong_policy_gets_its_place_and_cause(read, text, message):
    with pytest.raises(InputError, match=r"policy\.yaml") as error:
        read(text)
    assert message in str(error.value)


def test_conf_d_is_merged_in_name_order(read, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/20-late.yaml").write_text("mode: enforce\nrules: [{name: a, reservation: 2GiB}]")
    (tmp_path / "conf.d/10-early.yaml").write_text("mode: off\nrules: [{name: c, reservation: keep}]")
    (tmp_path / "conf.d/30-old.yaml.rpmsave").write_text("not: yaml: at all")
    policy = read("mode: shadow\nrules: [{name: a, reservation: 1GiB}, {name: b, reservation: keep}]")
    assert (policy.mode, [r.name for r in policy.rules], policy.rules[0].actions.reservation) == (
        "enforce",
        [*"abc"],
        2048,
    )
    (tmp_path / "conf.d/10-early.yaml").write_text("\nmod: off")
    with pytest.raises(InputError, match=r"10-early\.yaml:2: unknown key"):
        read("mode: off")


def test_the_shipped_site_file_states_the_defaults():
    assert load_site(ROOT / "etc/site.yaml") == Site()


def test_server_types_take_ranges_and_patterns(read):
    site = read("server_types:\n  old: {hosts: 'n[08-10],big1'}\n  new: {hosts: [n*]}", load_site)
    assert [site.server_type_of(host) for host in ("n09.example.org", "big1", "n11", "x")] == [
        "old",
        "old",
        "new",
        "default",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lsf: {unit: MiB}", 'did you mean "MB"'),
        ("lsf: {reserve_per: slot}", "use one of: job, task, host"),
        ("directories: {shared: data}", "start it with /"),
        ("server_types: {a: {hosts: 'n[1-99999999]'}}", "at most 20000 hosts"),
        ("server_types: {a: {hosts: 'node[01-04'}}", "not a list of hosts"),
        ("node: {system_cpus: 3-1}", "write it like 0-3,8"),
        ("node: {cgroup: /sys/fs/cgroup/x}", "such as /jobfit"),
    ],
)
def test_a_wrong_site_gets_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, load_site)


def test_the_compiled_copy_holds_all_of_it(read, tmp_path):
    read(
        rule("ceiling: 2x", "io: {read: 5MiB/s}", "max: {cpus: off}", "environment: {A: b}")
        + "examples: [{submit: bsub x, granted: {limit: absent}}]"
    )
    settings = Sources(ROOT / "etc/site.yaml", tmp_path / "policy.yaml").load()
    save_compiled(tmp_path / "compiled", settings)
    assert load_compiled(tmp_path / "compiled") == settings
    assert isinstance(load_compiled(tmp_path / "compiled").policy.rules[0].actions.ceiling, float)
