"""The order of a node's calls to its scheduler."""

from types import SimpleNamespace
from unittest import mock

from jobstarter.lending.liaison import Liaison


def test_a_job_is_sent_back_only_once_the_credit_that_is_under_way_can_be_taken_off():
    calls, control = [], mock.Mock()
    job = mock.Mock(frozen_s=10.0, loan=SimpleNamespace(shared_s=0.0, credited_s=0.0))
    liaison = Liaison(control, SimpleNamespace(run=lambda *call: calls.append(call)), mock.Mock())
    liaison.credit(job)
    liaison.send_back(job, lambda worked: None)
    for call, then in calls:  # the list grows meanwhile
        then(call())
    assert control.mock_calls == [mock.call.add_time(job.allocation, 1), mock.call.send_back(job.allocation, 1)]
