"""Sites keep history and pins under a job's digests, so each must stay, or still be looked up."""

import json

from esub.request import Work
from esub.signature import imported
from esub.signature.identify import identify
from support.rig import ROOT


def is_still_found(case):
    fields = case["work"]
    environment = tuple(map(tuple, fields.get("environment", ())))
    work = Work(**{**fields, "arguments": tuple(fields.get("arguments", ())), "environment": environment})
    found = identify(work, case.get("files", {}).get)
    own, kin = case["digests"][:5], list(imported.of_submission(work, found, None))
    if found.previous:
        return (found.previous, found.family, found.earlier, set(case["digests"][5:]) - set(kin)) == (*own[::2], set())
    return [found.digest, found.portable, found.family, found.variant, found.earlier, *kin] == case["digests"]


def test_every_digest_of_every_case_is_still_found():
    cases = [json.loads(line) for line in (ROOT / "tests/cases/digests.jsonl").read_text().splitlines()]
    assert len(cases) > 500
    assert [case["work"] for case in cases if not is_still_found(case)] == []
