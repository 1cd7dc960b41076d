"""The dates that --since and --until take, on every version of Python."""

from argparse import Namespace

import pytest

from jobfit.options.values import period_of


@pytest.mark.parametrize(
    "text", ["2024-03-01T00:00:00Z", "2024-03-01T00:00Z", "2024-03-01T00:00:00.0Z", "2024-03-01T01:00:00+0100"]
)
def test_a_date_may_have_a_zone(text):
    assert period_of(Namespace(since=text, until=None))[0] == 1709251200
