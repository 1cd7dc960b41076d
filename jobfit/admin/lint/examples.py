"""Tries the policy's examples. They run with no history, so they do not depend on what has been learned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Optional

from esub.decision.recorded import placement_of
from esub.pipeline import Pipeline
from esub.policy.model import PLACE_KEYS, Example
from esub.request import Submitter, Unreadable
from esub.routing.moves import text_of
from esub.scheduler.messages import SubmitResult
from esub.submit import answer
from jobcore import codec
from jobcore.records import Outcome
from jobcore.resources import WORDS, describe
from jobcore.service.wire import Message
from jobfit.client.hook_emulation import Result, read_submission, submit


def misses(pipeline: Pipeline, example: Example) -> Iterator[str]:
    """Yield each expectation that an example misses. Rules in shadow mode count as enforced."""
    results: list[SubmitResult] = []

    def transport(message: Message) -> Message:
        answered = answer(pipeline, Submitter(0, example.user, example.groups), message)
        if answered.result:
            results.append(answered.result)
            answered.reply["record"] = codec.dumps(answered.result.record)
        return answered.reply

    try:
        result = submit(read_submission(example.argv, pipeline.site, {}, str), transport, dry=True)
    except Unreadable as error:
        result = Result(passed=str(error))
    if result.decision is None:
        yield f"{example.where}: the example cannot be read: {result.passed}"
        return
    outcome = result.decision.shadow or result.decision.outcome
    placed = next((each.placed for each in results if each.placed), None)
    placement = {
        **{key: text_of(placed, key) if placed else None for key in PLACE_KEYS},
        **placement_of(result.decision, outcome),
    }
    yield from (f"{example.where}: {miss}" for miss in _misses(example, outcome, placement))


def _misses(example: Example, outcome: Outcome, placement: Mapping[str, Optional[str]]) -> Iterator[str]:
    if bool(outcome.rejected) != example.rejected:
        yield (
            f"expected it to pass, but {outcome.rejected}"
            if outcome.rejected
            else "expected a rejection, but it passes"
        )
        return
    told = [outcome.rejected] if outcome.rejected else [text for _, text in outcome.warnings]
    if example.says and not any(example.says in text for text in told):
        yield f'expected it to say "{example.says}", but it says {" ".join(told) or "nothing"}'
    if outcome.rejected:
        return
    if example.warned not in (None, bool(told)):
        yield f"expected no warning, but it gets: {told[0]}" if told else "expected a warning, but it gets none"
    for field, expected in example.granted:
        if (granted := getattr(outcome.granted, field)) != expected:
            yield f"expected {WORDS[field]} {describe(field, expected)}, but it gets {describe(field, granted)}"
    for key, wanted in example.placement:
        if placement[key] != wanted:
            yield f"expected {key} {wanted or 'absent'}, but it gets {placement[key] or 'absent'}"
