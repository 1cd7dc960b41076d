"""A program written against a release keeps working. The lists in tests/samples/COMMIT/ are never changed."""

import importlib
import itertools
import pickle
import re

import pytest

from jobfit.parser import build_parser
from support import public_commands, public_names
from support.rig import ROOT

LINES = [line for path in sorted(ROOT.glob("tests/samples/*/names.txt")) for line in path.read_text().splitlines()]
MODULES = sorted({line.partition(":")[0] for line in LINES})


def accepts_every_released_call(released, present):
    def positional(words):
        return [word.rstrip("=") for word in itertools.takewhile(lambda word: not word.startswith("*"), words)]

    same_order = positional(present)[: len(positional(released))] == positional(released)
    all_there = all(word in present or f"{word}=" in present for word in released if word != "*")
    none_required = all(word in released or word.endswith("=") or word.startswith("*") for word in present)
    return same_order and all_there and none_required


def faults_of(module):
    for line in LINES:
        match = re.fullmatch(rf"{module}:([\w.]+)(?:\((.*)\))?", line)
        if match is None:
            continue
        try:
            present = public_names.parameters(public_names.find(module, match[1]))
        except AttributeError:
            yield f"{line} is gone"
            continue
        if match[2] is not None and (present is None or not accepts_every_released_call(match[2].split(), present)):
            yield f"{line} now takes {present}"


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_takes_its_released_parameters(module):
    importlib.import_module(module)
    assert list(faults_of(module)) == []


@pytest.mark.parametrize("present", ["a", "b a=", "a b", "a b= c", "a * b="])
def test_the_comparison_notices_a_break(present):
    assert not accepts_every_released_call(["a", "b="], present.split())


def test_an_old_name_is_the_very_same_module_so_patches_and_pickles_hold():
    import esub.desk
    from esub import pipeline
    from jobcache import predict
    from jobcache.learning import r_predict

    assert (esub.desk, predict) == (pipeline, r_predict)
    assert (pipeline.__name__, pipeline.__spec__.name) == ("esub.pipeline", "esub.pipeline")
    assert pickle.loads(b"cjobcache.predict\nKnowledge\n.") is r_predict.Knowledge


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("jobcache.nothing")


def test_every_released_flag_and_json_key_is_still_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = {line for path in ROOT.glob("tests/samples/*/commands.txt") for line in path.read_text().splitlines()}
    present = {*public_commands.flags(build_parser()), *public_commands.json_keys(tmp_path)}
    assert len(released) > 1000
    assert sorted(released - present) == []
