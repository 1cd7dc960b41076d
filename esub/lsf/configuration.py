"""Reads the configuration files of the LSF cluster on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from jobcache.findings import output_of
from jobcache.site import LsfSite

NO_PROFILE = "Source the cluster's profile, which sets LSF_ENVDIR"


def conf_path() -> Path:
    return Path(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf")


def _settings(text: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r'^\s*(\w+)\s*=\s*"?([^"#\n]*)', text, re.M)}


def read_conf() -> dict[str, str]:
    """Return the settings of lsf.conf. Raises OSError."""
    return _settings(conf_path().read_text(errors="replace"))


def server_directory(conf: Mapping[str, str]) -> Path:
    """Return LSF_SERVERDIR, which holds eauth and the esubs."""
    return Path(conf.get("LSF_SERVERDIR") or os.environ.get("LSF_SERVERDIR", ""))


def read_settings(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Those of lsf.conf, and those of lsb.params."""
    conf = _settings(path.read_text(errors="replace"))
    files = Path(conf.get("LSB_CONFDIR", path.parent))
    found = (*files.glob("lsb.params"), *files.glob("*/*/lsb.params"))
    return conf, _settings("\n".join(each.read_text(errors="replace") for each in found))


def is_ibm() -> bool:
    return "IBM" in (output_of("lsid") or "").partition("\n")[0]


def administrators() -> set[str]:
    """The users and groups that the cluster's file names as its administrators. Volclava has no command for them."""
    try:
        directory = _settings(conf_path().read_text(errors="replace")).get("LSF_CONFDIR", conf_path().parent)
        cluster = re.search(r"^My cluster name is (\S+)", output_of("lsid") or "", re.M)
        text = Path(directory, f"lsf.cluster.{cluster[1]}").read_text(errors="replace") if cluster else ""
    except OSError:
        return set()
    section = re.search(r"^\s*Begin\s+ClusterAdmins(.*?)^\s*End\s+ClusterAdmins", text, re.M | re.S | re.I)
    lines = re.findall(r"^\s*Administrators\s*=([^#\n]*)", section[1] if section else "", re.M | re.I)
    return {name for line in lines for name in line.split()}


def is_enabled(settings: Mapping[str, str], *names: str) -> bool:
    return any(settings.get(name, "").upper().startswith("Y") for name in names)


def as_configured(stated: LsfSite, conf: Mapping[str, str], parameters: Mapping[str, str], ibm: bool) -> LsfSite:
    """The `lsf` section of site.yaml, put right wherever LSF's own files say otherwise."""

    def basis(said: str, per_task: bool) -> str:
        return "task" if per_task else "job" if said == "task" else said

    return replace(
        stated,
        unit=(conf.get("LSF_UNIT_FOR_LIMITS") or ("KB" if ibm else "MB"))[0].upper() + "B",
        reserve_per=basis(
            stated.reserve_per, is_enabled(parameters, "RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT")
        ),
        limit_per=basis(stated.limit_per, "memory" in conf.get("LSB_RESOURCE_ENFORCE", "")),
        ibm=ibm,
    )
