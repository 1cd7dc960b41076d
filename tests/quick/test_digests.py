"""Sites keep history and pins under a job's digests, so none of them may ever change."""

import json

from esub.request import Work
from esub.signature import imported
from esub.signature.identify import identify
from support.rig import ROOT


def digests_of(case):
    fields = case["work"]
    environment = tuple(map(tuple, fields.get("environment", ())))
    work = Work(**{**fields, "arguments": tuple(fields.get("arguments", ())), "environment": environment})
    found = identify(work, case.get("files", {}).get)
    own = [found.digest, found.portable, found.family, found.variant, found.earlier]
    return [*own, *imported.of_submission(work, found, None)]


def test_every_digest_of_every_case_stays_as_it_is():
    cases = [json.loads(line) for line in (ROOT / "tests/cases/digests.jsonl").read_text().splitlines()]
    assert len(cases) > 500
    assert [case["work"] for case in cases if digests_of(case) != case["digests"]] == []
