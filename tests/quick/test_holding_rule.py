"""The rule that holds jobs: by example, and over random histories of a node."""

from types import SimpleNamespace

import pytest

from jobstarter import loan
from jobstarter.lending import holding_rule
from jobstarter.lending.holding_rule import Claim, grants, has_first_step, is_held, left_behind, may_start
from jobstarter.loan import Loan
from support.node_histories import FAILURES, survey


def at_fence(use, request, stride=2, **more):
    """A job that has just used up its grant."""
    return Claim(use, request, stride, grant=use + stride, **more)


def held(*claims, capacity=100):
    return [is_held(claim, grant, capacity) for claim, grant in zip(claims, grants(claims, capacity))]


def starts(newcomer, *claims):
    return may_start(claims, newcomer, 100, has_lowered=True)


def test_jobs_whose_requests_all_fit_get_them_whole():
    assert grants([at_fence(10, 60), at_fence(39, 40)], 100) == [60, 40]
    assert grants([], 100) == []


def test_a_job_waits_with_memory_free_if_that_is_what_another_needs_to_finish():
    assert held(at_fence(20, 80), Claim(50, 78, 2, 54)) == [True, False]
    assert held(at_fence(20, 80), Claim(50, 70, 2, 54)) == [False, False]


def test_the_older_job_gets_the_last_safe_step():
    assert held(at_fence(18, 80), at_fence(18, 80)) == [False, True]


def test_a_firm_job_counts_whole_and_is_never_held():
    claims = [at_fence(38, 90), Claim(1, 60, 2, firm=True)]
    assert (grants(claims, 100), held(*claims)) == ([40, 60], [True, False])
    assert held(Claim(99, 60, 2, 60, firm=True), capacity=10) == [False]


def test_a_grant_that_is_not_used_goes_to_a_job_that_needs_it():
    assert held(Claim(5, 70, 2, 70), at_fence(28, 60)) == [False, False]


def test_a_node_on_which_every_job_is_held_frees_what_stopped_jobs_have_not_used():
    stopped = [Claim(20, 60, 4, 24, has_stopped=True), Claim(21, 60, 4, 24, has_stopped=True)]
    assert held(*stopped, Claim(52, 58, 4, 54, has_stopped=True)) == [True, True, False]
    assert held(*(claim._replace(has_stopped=False) for claim in stopped), Claim(52, 58, 4, 54)) == [True] * 3


def test_jobs_that_overshot_their_grants_and_were_braked_go_on_once_they_have_stopped_growing(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(loan, "time", SimpleNamespace(monotonic=lambda: clock.now))
    loans = [Loan(grant=grant, braked=True) for grant in (520, 274, 353, 256)]
    for each, use in zip(loans, (400, 274, 266, 142)):
        each.begin_wait(use)

    def held_after(seconds):
        clock.now += seconds
        claims = [Claim(each.highest, 550, 128, each.grant, has_stopped=each.has_stopped) for each in loans]
        return held(*claims, capacity=1372)

    clock.now += 4
    loans[0].notice_use(520)
    assert held_after(0) == [True] * 4
    assert (held_after(2), [each.has_stopped for each in loans]) == ([False, True, True, True], [False, *[True] * 3])


def test_the_reserve_is_used_only_when_every_job_is_held():
    assert grants([Claim(45, 60, 4, 45), Claim(54, 58, 4, 54)], 100, reserve=3) == [45, 58]
    assert grants([Claim(45, 60, 4, 45), Claim(50, 54, 4, 54)], 100, reserve=30) == [45, 54]


def test_a_request_above_the_node_is_for_the_whole_node():
    assert (grants([at_fence(97, 500)], 100), held(at_fence(97, 500))) == ([100], [False])


def test_a_job_with_no_stride_still_gets_on():
    assert held(at_fence(10, 80, stride=0), at_fence(10, 80, stride=0)) == [False, False]


def test_no_order_counts_on_the_end_of_a_lasting_job():
    assert starts(Claim(0, 80, 2), Claim(30, 40, 2, 34))
    assert not starts(Claim(0, 80, 2), Claim(30, 40, 2, 34, lasting=True))


def test_lasting_jobs_must_fit_together():
    worker = Claim(1, 40, 2, 5, lasting=True)
    assert (starts(worker, worker), starts(worker, worker, worker)) == (True, False)


def test_on_an_unsafe_node_all_lasting_jobs_go_on_while_there_is_room():
    worker = at_fence(10, 60, lasting=True)
    assert held(worker, worker, worker, at_fence(10, 90)) == [False] * 4


def test_a_job_past_its_request_gets_only_what_is_promised_to_no_other():
    assert grants([at_fence(31, 30), Claim(1, 50, 2, 50)], 100) == [50, 50]
    assert held(at_fence(48, 30), Claim(1, 50, 2, 50)) == [True, False]


def test_a_job_past_its_request_goes_on_when_there_is_no_end_to_wait_for():
    assert held(at_fence(48, 30), Claim(1, 50, 2, 50, lasting=True)) == [False, False]


def test_no_job_waits_for_good_for_what_a_lasting_job_took_past_its_request():
    assert held(Claim(70, 20, firm=True, lasting=True), at_fence(28, 60)) == [False, False]


def test_the_memory_of_a_job_that_made_no_request_is_given_to_no_other():
    assert held(Claim(70, 0, firm=True, lasting=True), at_fence(28, 60)) == [False, True]


def test_a_job_that_needs_the_memory_of_files_left_behind_waits_for_it():
    assert held(at_fence(50, 90), left_behind(30)) == [False, False]
    assert held(at_fence(68, 90), left_behind(30)) == [True, False]


def test_no_lowered_job_starts_while_an_older_one_is_held():
    older = at_fence(20, 80), Claim(50, 78, 2, 54)
    assert held(*older) == [True, False]
    assert (starts(Claim(0, 5, 2), *older), starts(Claim(0, 5, 2), older[1])) == (False, True)


def test_a_firm_job_starts_beside_a_held_one_unless_it_takes_that_ones_step():
    older = at_fence(20, 80), Claim(50, 78, 2, 54)
    assert [starts(Claim(0, request, firm=True), *older) for request in (22, 23)] == [True, False]


def test_with_no_lowered_job_the_schedulers_word_stands():
    firm = Claim(1, 70, firm=True)
    assert (may_start([firm], firm, 100, has_lowered=False), starts(firm, firm)) == (True, False)
    assert starts(Claim(0, 500, 80))


def test_a_first_step_needs_room_for_two_strides_or_for_all_of_a_firm_job():
    head = [Claim(86, 95, 2, 90, lasting=True)]
    assert [has_first_step(head, Claim(0, 50, stride), 100) for stride in (5, 6)] == [True, False]
    assert [has_first_step(head, Claim(0, request, firm=True), 100) for request in (10, 11)] == [True, False]


def test_random_histories_have_no_kill_no_deadlock_and_no_starved_job():
    counts, examples = survey(range(4000))
    assert examples == {}
    events = ("held", "waited to start", "last resort", "files left", "past its request", "taken for idle")
    assert min(counts[event] for event in events) > 100


def broken(**functions):
    return SimpleNamespace(**{**vars(holding_rule), **functions})


def while_there_is_room(claims, capacity):
    """Give each job its next step if that is free, with no thought of whether any job can then finish."""
    goals = [max(min(claim.request, capacity), claim.use) for claim in claims]
    wanted = [goal if c.firm else min(c.use + 2 * c.stride + 1, goal) for c, goal in zip(claims, goals)]
    given = [most if c.firm else min(max(c.grant, c.use), most) for c, most in zip(claims, wanted)]
    for index, most in enumerate(wanted):
        given[index] += max(min(most - given[index], capacity - sum(given)), 0)
    return given


def if_there_is_room(claims, newcomer, capacity, has_lowered):
    return not (claims and has_lowered) or has_first_step(claims, newcomer, capacity)


def as_if_none_lasted(claims, capacity):
    return grants([claim._replace(lasting=False) for claim in claims], capacity)


@pytest.mark.parametrize(
    ("rule", "failure"),
    [
        (broken(is_held=lambda *_: False, grants=lambda claims, _: [c.request for c in claims]), "kill"),
        (broken(grants=while_there_is_room), "deadlock"),
        (broken(grants=as_if_none_lasted), "deadlock"),
        (broken(may_start=if_there_is_room), "overtaken"),
        (broken(may_start=lambda claims, *_, **__: not claims), "needless wait"),
        (broken(is_held=lambda claim, *more: is_held(claim._replace(firm=False), *more)), "firm job held"),
    ],
    ids=["no holding", "no safe state", "none lasts", "any start", "one at a time", "none is firm"],
)
def test_the_histories_show_up_a_broken_rule(rule, failure):
    counts, _ = survey(range(400), rule)
    assert (failure in FAILURES, counts[failure] >= 5) == (True, True)
