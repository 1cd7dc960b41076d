"""`jobfit schema`: prints the JSON Schema of the policy or of the site file, for an editor."""

from __future__ import annotations

from argparse import Namespace

from esub.policy.loader import POLICY
from jobcore.site.loader import SITE
from jobcore.site.shapes import document_schema
from jobfit.context import Context
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
    shape, title = (POLICY, "jobfit policy") if arguments.file == "policy" else (SITE, "jobfit site file")
    views.print_json(document_schema(shape, title))
    return 0
