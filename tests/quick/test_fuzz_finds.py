"""Each input with which a fuzz target once failed, and the seeds that the targets start from."""

import pytest

from fuzz.targets import FINDS, SEEDS, TARGETS

INPUTS = {f"{name}-seed{number}": seed for name, seeds in SEEDS.items() for number, seed in enumerate(seeds)}
INPUTS.update({path.name: path.read_bytes() for path in FINDS.iterdir()})


@pytest.mark.parametrize("name", sorted(INPUTS))
def test_it_is_handled_or_refused_in_a_documented_way(name):
    assert TARGETS[name.partition("-")[0]](INPUTS[name]) is None
