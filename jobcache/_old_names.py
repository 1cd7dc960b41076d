"""Serves a released module under its old name, from the `_moved.py` of its package.

The old name gets the new module itself, so `isinstance`, patches and pickles hold. Type checkers do not see old
names, and so mypy catches any that the project itself uses.
"""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Optional


def _table(name: str) -> ModuleType:
    return importlib.import_module(f"{name.partition('.')[0]}._moved")


def spec_of(name: str) -> Optional[ModuleSpec]:
    """None for a name that was never released."""
    return ModuleSpec(name, _Forwarder()) if name in _table(name).MODULES else None


class _Forwarder(Loader):
    def exec_module(self, module: ModuleType) -> None:
        old, table = module.__name__, _table(module.__name__)
        present = importlib.import_module(table.MODULES[old])
        for name, home in getattr(table, "SPLIT_OFF", {}).get(old, {}).items():
            setattr(present, name, getattr(importlib.import_module(home), name))
        sys.modules[old] = present
