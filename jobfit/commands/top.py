"""`jobfit top`: shows the running jobs and their nodes now."""

from __future__ import annotations

import gc
import json
from argparse import Namespace
from typing import Optional

from jobfit.client.service_client import running_now
from jobfit.context import Context
from jobfit.top import forms, screen


def execute(context: Context, arguments: Namespace) -> int:
    def lines(most: Optional[int] = None) -> list[str]:
        running = running_now(context, arguments.user)
        return forms.as_lines(running, forms.chosen(running.jobs, only_idle=arguments.idle), most)

    if not (arguments.json or arguments.once) and screen.is_possible():
        screen.show(lines)
        return 0
    gc.disable()  # it would go through a large cluster's jobs again and again
    try:
        if arguments.json:
            running = running_now(context, arguments.user)
            print(json.dumps(forms.as_json(running, forms.chosen(running.jobs, only_idle=arguments.idle))))
        else:
            print("\n".join(lines()))
    finally:
        gc.enable()
    return 0
