"""Stand-ins for LSF's queries, which print what a test gives them. The forms are those of IBM's manuals."""

import os
import shlex

STARTER = 'eval "$(/x/jobstarter --attach $$ --exports)"; %USRCMD'
IBM = {
    "lsid": "IBM Spectrum LSF Standard 10.1.0.14, Jun 01 2023\n\nMy cluster name is one\n",
    "bparams -a": "lsb.params configuration at Mon\n\tDEFAULT_QUEUE = q\n\tRESOURCE_RESERVE_PER_TASK = N\n",
    "bmgroup -r -w": "GROUP_NAME HOSTS GROUP_ADMIN\nlittle small1 small2 ( - )\nevery all ( admin )\n",
    "busers all": "USER/GROUP JL/P MAX NJOBS PEND RUN SSUSP USUSP RSV\ndefault - - - - - - - -\n",
    "bugroup -r -w": "GROUP_NAME USERS GROUP_ADMIN\nstudents alice bob ( - )\n",
}


def hosts(**sizes):
    """Return the listings of hosts with these slots and this memory."""
    lshosts = [
        f"{name} X86_64 Intel 12.5 {slots} {size} 3.9G Yes (linux {name}ish)" for name, (slots, size) in sizes.items()
    ]
    bhosts = [f"{name} ok - {slots} 0 0 0 0 0" for name, (slots, _) in sizes.items()]
    return {
        "lshosts -w": "\n".join(["HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES", *lshosts]),
        "bhosts -w -X": "\n".join(["HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV", *bhosts]),
    }


def queue(lines="", name="q", on="all", slots="- - - -", starter=STARTER):
    """Return one entry of `bqueues -l`. The queue `q` is the default."""
    return (
        f"\nQUEUE: {name}\n  -- MEMLIMIT and RES_REQ: as you like.{'  This is the default queue.' * (name == 'q')}\n\n"
        "PARAMETERS/STATISTICS\nPRIO NICE STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SSUSP USUSP RSV PJOBS\n"
        f" 30 0 Open:Active {slots} 0 0 0 0 0 0 0\n\n{lines}\n\nUSERS: all\nHOSTS:  {on}\n"
    ) + (f"JOB_STARTER:  {starter}\n" if starter else "")


def profile(name, lines):
    """Return one entry of `bapp -l`."""
    return f"APPLICATION NAME: {name}\n -- Text.\n\nSTATISTICS:\n NJOBS PEND\n 0 0\n\nPARAMETERS:\n\n{lines}\n"


def install(directory, monkeypatch, answers, conf="LSF_UNIT_FOR_LIMITS=MB\n"):
    """Put the commands on PATH. Each prints the answer to its whole command line, and fails if there is none."""
    directory.mkdir(exist_ok=True)
    (directory / "lsf.conf").write_text(conf)
    for program in {"bsub", "bjobs", *(line.split()[0] for line in answers)}:
        own = {line[len(program) + 1 :]: text for line, text in answers.items() if line.split()[0] == program}
        cases = [f"{shlex.quote(words)}) printf %s {shlex.quote(text)};;" for words, text in own.items() if text]
        script = ["#!/bin/sh", 'case "$*" in', *cases, "*) echo 'LSF is down' >&2; exit 255;;", "esac"]
        (directory / program).write_text("\n".join(script))
        (directory / program).chmod(0o755)
    monkeypatch.setenv("LSF_ENVDIR", str(directory))
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
