"""The shape of the source tree. `lint-imports` checks the layers that pyproject.toml lists."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from support.rig import ROOT

PACKAGES = ("esub", "jobstarter", "jobcache", "jobcore", "jobfit")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(path):
    """The project's modules that this one imports when it is loaded."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in inner)


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: MODULES.keys() & set(imports_of(path)) for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_every_module_opens_with_its_job():
    silent = [name for name, path in MODULES.items() if not ast.get_docstring(ast.parse(path.read_text()))]
    assert silent == ["jobfit.__main__"]


@pytest.mark.parametrize(
    ("hook", "packages"),
    [
        ("esub.lsf.hook", {"esub", "esub.lsf"}),
        ("esub.slurm.epilog", {"esub", "esub.slurm"}),
        ("jobstarter.starter", {"jobstarter"}),
    ],
)
def test_a_hook_loads_only_its_client_and_built_in_modules(hook, packages):
    code = f"import sys; sys.path += [{str(ROOT)!r}]; before = set(sys.modules)\n"
    code += f"import {hook}; print(*set(sys.modules) - before)"
    loaded = set(subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True).split())
    assert loaded - {"_socket", *sys.builtin_module_names} == {hook, *packages, "jobcore", "jobcore.hook_client"}


@pytest.mark.parametrize(
    "page", [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_every_source_path_in_the_manual_exists(page):
    paths = re.findall(rf"`((?:{'|'.join(PACKAGES)})/[\w/.]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_an_init_file_holds_only_a_docstring():
    bodies = {name: ast.parse(path.read_text()).body for name, path in MODULES.items() if path.name == "__init__.py"}
    assert [name for name, body in bodies.items() if len(body) > 1] == ["jobfit"]  # which has the version


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_every_link_in_the_manual_leads_somewhere(page):
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(link)] == []
