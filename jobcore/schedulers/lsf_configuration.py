"""Reads the settings of the LSF cluster on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcore.commands import output_of
from jobcore.schedulers.traits import LSF
from jobcore.site.cluster import LsfConfig
from jobcore.site.model import LsfSite, Site

NO_PROFILE = "Source the cluster's profile, which sets LSF_ENVDIR"
CLOSING_INDEX = "jobfit_full"  # the load index that elim.jobfit reports
_DEEPEST_INCLUDE = 8


def conf_path() -> Path:
    return Path(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf")


def _settings(text: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r'^[ \t]*(\w+)[ \t]*=[ \t]*"?([^"#\n]*)', text, re.M)}


def _with_includes(path: Path, depth: int = 0) -> str:
    """Return the text of one of LSF's files, with each `#INCLUDE` replaced by that file. Raises OSError."""
    if depth > _DEEPEST_INCLUDE:
        raise OSError(f"{path} includes itself")

    def included(line: re.Match[str]) -> str:
        return _with_includes(path.parent / line[1], depth + 1)

    return re.sub(r'^[ \t]*#INCLUDE[ \t]+"([^"\n]+)".*', included, path.read_text(errors="replace"), flags=re.M)


def read_conf() -> dict[str, str]:
    """Return the settings of lsf.conf. Raises OSError."""
    return _settings(_with_includes(conf_path()))


def server_directory(conf: Mapping[str, str]) -> Path:
    """Return LSF_SERVERDIR, which holds eauth and the esubs."""
    return Path(conf.get("LSF_SERVERDIR") or os.environ.get("LSF_SERVERDIR", ""))


def ask_parameters(*, ibm: bool) -> Optional[dict[str, str]]:
    """Return the settings of lsb.params that are in force, or None if LSF does not answer."""
    shown = output_of("bparams", "-a" if ibm else "-l")  # Volclava has no -a
    return _settings(shown or "") or None


def _read_parameters(conf: Mapping[str, str]) -> dict[str, str]:
    """Return the settings in the file lsb.params, of which one in LSF_LIVE_CONFDIR goes first. Raises OSError."""
    for directory in filter(None, [conf.get("LSF_LIVE_CONFDIR"), conf.get("LSB_CONFDIR", conf_path().parent)]):
        for pattern in ("lsb.params", "*/configdir/lsb.params", "lsbatch/*/configdir/lsb.params"):
            for path in Path(directory).glob(pattern):
                return _settings(_with_includes(path))
    return {}


def is_ibm(lsid: str) -> bool:
    """Return whether this output of lsid is that of IBM's LSF, and not of a descendant of OpenLava."""
    return "IBM" in lsid.partition("\n")[0]


def administrators() -> set[str]:
    """Return the administrators, users or groups, in the cluster's file. Volclava has no command that lists them."""
    try:
        directory = read_conf().get("LSF_CONFDIR", conf_path().parent)
        cluster = re.search(r"^My cluster name is (\S+)", output_of("lsid") or "", re.M)
        text = _with_includes(Path(directory, f"lsf.cluster.{cluster[1]}")) if cluster else ""
    except OSError:
        return set()
    section = re.search(r"^\s*Begin\s+ClusterAdmins(.*?)^\s*End\s+ClusterAdmins", text, re.M | re.S | re.I)
    lines = re.findall(r"^\s*Administrators\s*=([^#\n]*)", section[1] if section else "", re.M | re.I)
    return {name for line in lines for name in line.split()}


def is_enabled(settings: Mapping[str, str], *names: str) -> bool:
    return any(settings.get(name, "").upper().startswith("Y") for name in names)


def config_of(conf: Mapping[str, str], parameters: Mapping[str, str], *, ibm: bool) -> LsfConfig:
    """Return how LSF reads a request, from the settings of lsf.conf and lsb.params."""
    return LsfConfig(
        unit=(conf.get("LSF_UNIT_FOR_LIMITS") or ("KB" if ibm else "MB"))[0].upper() + "B",
        reserves_per_task=is_enabled(parameters, "RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT"),
        limits_per_task="memory" in conf.get("LSB_RESOURCE_ENFORCE", ""),
        parses_scripts=is_enabled(conf, "LSB_BSUB_PARSE_SCRIPT"),
        ibm=ibm,
        interactive_queues=tuple(parameters.get("DEFAULT_INTERACTIVE_QUEUE", "").split()),
    )


def with_config(site: Site, config: LsfConfig) -> Site:
    """Return the site with its `lsf` section put right wherever LSF itself says otherwise."""

    def basis(stated: str, per_task: bool) -> str:
        if per_task:
            return "task"
        return "job" if stated == "task" else stated

    section = replace(
        site.lsf,
        unit=config.unit,
        reserve_per=basis(site.lsf.reserve_per, config.reserves_per_task),
        limit_per=basis(site.lsf.limit_per, config.limits_per_task),
        parses_scripts=config.parses_scripts,
        ibm=config.ibm,
        reserves_on_each_host=not config.reserves_per_task,
    )
    return replace(site, lsf=section)


def read_config() -> LsfConfig:
    """Return how the LSF on this machine reads a request, by its files where it does not answer. Raises OSError."""
    conf, lsid = read_conf(), output_of("lsid")
    ibm = is_ibm(lsid) if lsid else bool(shutil.which("bapp"))  # which only IBM's has
    return config_of(conf, ask_parameters(ibm=ibm) or _read_parameters(conf), ibm=ibm)


@functools.lru_cache(maxsize=1)
def _config_at(path: Path) -> Optional[LsfConfig]:
    with contextlib.suppress(OSError):
        return read_config() if path.is_file() and shutil.which("bparams") else None
    return None


def as_configured(site: Site) -> Site:
    """Return the site with LSF's own settings, for a command. LSF is asked once, and only on a machine that has it."""
    cluster = site.cluster(LSF.name)
    config = cluster.lsf_config if cluster else _config_at(conf_path())
    return with_config(site, config) if config else site


def for_logs(site: Site) -> Site:
    """Return the site for reading a log, which may be another cluster's: site.yaml counts if it says how to read it."""
    return as_configured(site) if site.lsf == LsfSite() else site
