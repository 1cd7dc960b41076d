"""What `check` finds in a policy that loads, and the JSON Schema beside the loader."""

import itertools
import json
import re

import jsonschema
import pytest
import yaml

from esub.policy.loader import POLICY, load_policy
from jobcore.errors import InputError
from jobcore.site.cluster import Cluster, KnownQueue
from jobcore.site.loader import SITE, load_site
from jobcore.site.model import Site
from jobcore.site.shapes import document_schema
from jobfit.admin.lint import contradictions, names
from support.deciding import policy_of
from support.rig import ROOT


def rules(*texts):
    return policy_of("rules:\n" + "".join(f"  - {{name: r{n}, {text}}}\n" for n, text in enumerate(texts)))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("match: {cpus: {min: 8, max: 4}}", "min is above max"),
        ("match: {granted: {memory: {min: 2GiB, max: 1GiB}}}", "min is above max"),
        ("match: {group: a}, unless: {group: a}", "exempts every job"),
        ("match: {queue: [gpu1, gpu*], cpus: {min: 8}}, unless: {queue: g*, cpus: {min: 4}}", "exempts every job"),
        ("unless: {user: '*'}", "exempts every job"),
        ("match: {gpus: absent, gpu_type: a100}", "no GPUs has no gpu_type"),
        ("match: {given: memory, memory: absent}", "both given and absent"),
        ("match: {hosts: {min: 8}, cpus: {max: 4}}", "more hosts than CPUs"),
        ("match: {scheduler: lsf, qos: high}", "LSF has no qos"),
        ("match: {queue: old, cpus: 4}", 'rule "r1" first sends all such jobs to new'),
        ("match: {queue: [absent, a]}, unless: {queue: '*'}", None),
        ("match: {name: '^[a-z]+$'}", "regular expression"),
        ("match: {group: a}, unless: {group: b}", None),
        ("match: {cpus: {min: 2}}, unless: {cpus: {min: 4}}", None),
        ("match: {queue: 'a*'}, unless: {queue: 'a?'}", None),
        ("match: {queue: [old, other]}", None),
        ("match: {scheduler: lsf, qos: absent}", None),
    ],
)
def test_a_rule_that_can_never_match(rule, cause):
    found = list(contradictions.dead_rules(rules(f"{rule}, warn: Hello.", "match: {queue: old}, set: {queue: new}")))
    assert [text.startswith('rule "r0" can never match') and cause in text for text in found] == [True] * bool(cause)


def route(source, target, more="", key="queue"):
    return f"match: {{{key}: {source}, {more}}}, set: {{{key}: {target}}}"


@pytest.mark.parametrize(
    ("texts", "loop"),
    [
        ([route("a", "b"), route("b", "a")], "queue a -> b -> a"),
        (
            [route("a", "b"), route("b*", "c", "cpus: {min: 4}"), route("[c, d]", "a", "group: x")],
            "queue a -> b -> c -> a",
        ),
        ([route("a", "b", key="qos"), route("b", "a", key="qos")], "qos a -> b -> a"),
        ([route("a", "b"), route("b", "a", "granted: {memory: {max: 1GiB}}")], "queue a -> b -> a"),
        (["match: {gpus: 1}, set: {queue: b}", route("b", "a")], "queue a -> b -> a"),
        ([route("a", "b"), route("b", "c")], None),
        ([route("[a, b]", "b")], None),
        ([route("a", "b", "gpus: {min: 1}"), route("b", "a", "gpus: absent")], None),
        ([route("a", "b", "memory: {min: 9GiB}"), route("b", "a", "granted: {memory: {max: 8GiB}}")], None),
        ([route("a", "b", "user: x"), route("b", "a") + ", unless: {user: x}"], None),
        (["set: {queue: a}", "match: {gpus: 1}, set: {queue: b}"], None),
    ],
)
def test_a_route_that_loops(texts, loop):
    assert [loop in text for text in contradictions.routing_loops(rules(*texts))] == [True] * bool(loop)


def test_a_loop_is_found_among_many_routes():
    ladder = [route(f"q{n}", f"q{n + step}") for n in range(150) for step in (1, 2)]
    assert len(list(contradictions.routing_loops(rules(*ladder, route("q70", "q68"))))) == 1


def test_a_minimum_above_its_maximum():
    (rule,) = rules("min: {cpus: 8, memory: 2GiB}, max: {cpus: 4}, defaults: {memory: 1GiB}").rules
    assert [re.search("own minimum|above its maximum", text)[0] for text in contradictions.of_rule(rule)] == [
        "own minimum",
        "above its maximum",
    ]


def test_a_queue_is_missed_only_where_its_scheduler_has_answered():
    policy = rules(
        "match: {queue: [main, 'x*', absent]}, set: {queue: gpo}", "match: {scheduler: lsf, queue: z}, warn: Hi."
    )
    site = Site(clusters=(Cluster("slurm", (KnownQueue("main", True), KnownQueue("gpu"))),))
    assert list(names.find(policy.rules, site)) == [
        'rule "r0": queue "gpo" does not exist on Slurm; did you mean "gpu"?'
    ]
    assert list(names.find(policy.rules, Site())) == []


def test_a_route_after_sizing_to_a_queue_of_unknown_size_gets_a_remark():
    sized = route("a", "b", "granted: {memory: {max: 1GiB}}")
    assert len(list(names.unsized_destinations(rules(sized).rules, Site()))) == 1
    assert list(names.unsized_destinations(rules(sized, "match: {queue: b}, max: {memory: 9GiB}").rules, Site())) == []


def validator(shape):
    schema = document_schema(shape, "title")
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_takes_every_policy_and_site_file_of_the_project():
    policies, sites = validator(POLICY), validator(SITE)
    for path in itertools.chain(ROOT.glob("policies/*.yaml"), ROOT.glob("tests/cases/filters/*.yaml")):
        policies.validate(yaml.safe_load(path.read_text()))
    for path in ("etc/site.yaml", "packaging/site.yaml", "tests/lab/site/files/etc/jobfit/site.yaml"):
        sites.validate(yaml.safe_load((ROOT / path).read_text()))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (
            "mode: OFF, ratio: off, max: {walltime: 12:00:00, cpus: unlimited}, resident_cap: no, io: {read: 5MiB/s}",
            None,
        ),
        ("match: {queue: [1, no], exclusive: absent, gpus: [0, {min: 4}]}, reject: true, ceiling: 1.5x", None),
        ("reservaton: keep", 'did you mean "reservation"?'),
        ("max: {memory: 4000}", "has no unit"),
        ("match: {cpus: {minimum: 4}}, warn: Hi.", 'did you mean "min"?'),
        ("match: {memory: large}, warn: Hi.", "write a range"),
        ("match: {cpus: {}}, warn: Hi.", "write a range"),
        ("require: [account]", 'did you mean "project"?'),
        ("set: {partition: gpu}", 'unknown key "partition"; did you mean "queue"?'),
        ("reject: Sorry, ask us.", "holds a comma in quotes"),
        ("unless: [{user: a}], warn: Hi.", "not a list"),
        ("set: {exclusive: sometimes}", "neither true nor false"),
        ("warn: false", "write what the user is to read"),
        ("min: {gpus: 0}", "above 0"),
    ],
)
def test_the_schema_and_the_loader_agree(rule, cause, tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(f"rules: [{{{rule}}}]")
    assert validator(POLICY).is_valid(yaml.safe_load(path.read_text())) == (cause is None)
    if cause is None:
        assert len(load_policy(path).rules) == 1
    else:
        with pytest.raises(InputError, match=re.escape(cause)):
            load_policy(path)


@pytest.mark.parametrize("text", ["lsf: {unit: PB}", "directories: {state: here}", "queues: {a: {min: 1GiB}}"])
def test_both_refuse_a_wrong_site_file(text, tmp_path):
    (tmp_path / "site.yaml").write_text(text)
    assert not validator(SITE).is_valid(yaml.safe_load(text))
    with pytest.raises(InputError):
        load_site(tmp_path / "site.yaml")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("match: {granted: {cpus: 1}}, max: {cpus: 4}", "can only `set` or `warn`"),
        ("match: {granted: {memory: absent}}, warn: Hi.", "write ranges here"),
        ("unless: {}, warn: Hi.", "every job would be exempt"),
        ("set: {}", "write it like"),
        ("set: {queue: absent}", "cannot be set here"),
        ("set: {queue: 'a,b'}", "for several, write [a,b]"),
        ("set: {constraint: 'a|b'}", "a feature's name"),
        ("set: {pre_exec: 'run {project}'}", "unknown placeholder"),
        ("reject: false", "give that rule an `unless`"),
        ("warn: Hi., message: Why.", 'add "max" here'),
    ],
)
def test_a_rule_that_cannot_work_is_refused(rule, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        rules(rule)


@pytest.mark.parametrize(("file", "shape"), [("policy", POLICY), ("site", SITE)])
def test_the_command_prints_the_schema(jobfit, file, shape):
    assert json.loads(jobfit("schema", file).out)["properties"].keys() == shape.schema["properties"].keys()


def test_check_fails_on_what_it_finds(jobfit, tmp_path):
    (tmp_path / "p.yaml").write_text(f"rules: [{{{route('a', 'b')}}}, {{{route('b', 'a')}}}]")
    done = jobfit("--policy", "p.yaml", "check", "--json", status=1)
    assert "form a loop" in json.loads(done.out)["findings"][0]
