"""Writes the man pages into a directory: jobfit(1) from the parser, and those of section 5 from docs/."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from commands import ROOT, arguments, subcommands, walk

from jobfit import __version__

PAGES = {"jobfit(1)": "", "jobfit-policy(5)": "docs/policy.md", "jobfit-site(5)": "docs/site.md"}
_EVERYWHERE = {"help", "site", "policy", "state"}


def plain(text: str) -> str:
    """Escape text for roff."""
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")


def inline(markdown: str) -> str:
    text = plain(re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", markdown.replace("\\|", "|")))
    return re.sub(r"`([^`]+)`|\*\*([^*]+)\*\*", lambda match: f"\\fB{match[1] or match[2]}\\fR", text)


def from_markdown(text: str) -> Iterator[str]:
    """Convert the subset of Markdown that the docs use to roff. A table's row becomes a tagged paragraph."""
    yield ".SH DESCRIPTION"
    for number, chunk in enumerate(re.split(r"^```.*\n", text.partition("\n")[2], flags=re.M)):
        if number % 2:
            yield from (".PP", ".nf", *map(plain, chunk.splitlines()), ".fi")
            continue
        for block in filter(None, map(str.strip, chunk.split("\n\n"))):
            if block.startswith("#"):
                yield f".SH {block.lstrip('# ').upper()}"
            elif block.startswith("|"):
                for row in block.splitlines()[2:]:
                    first, *rest = (cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1])
                    yield from (".TP", inline(first), "\n.br\n".join(map(inline, filter(None, rest))))
            else:
                yield from (".PP", *map(inline, block.splitlines()))


def _option(action: argparse.Action) -> Iterator[str]:
    value = "" if action.nargs == 0 else "|".join(action.choices or ()) or str(action.metavar or action.dest)
    breakable = plain(value).replace("|", "|\\:")
    yield from (".TP", f"\\fB{plain(', '.join(action.option_strings))}\\fR {breakable}")
    yield plain((action.help or "").replace("%%", "%"))


def from_parser() -> Iterator[str]:
    (_, top), *commands = walk()
    yield from (".SH SYNOPSIS", plain("jobfit [--site FILE] [--policy FILE] [--state DIR] COMMAND ..."))
    yield from (
        ".SH DESCRIPTION",
        plain(top.description or ""),
        plain("The manual is in /usr/share/doc/jobfit-common."),
    )
    yield ".SH OPTIONS"
    yield from (line for action in arguments(top) for line in _option(action))
    yield ".SH COMMANDS"
    for words, parser in (command for command in commands if not subcommands(command[1])):
        own = [action for action in arguments(parser) if action.dest not in _EVERYWHERE]
        operands = [
            "|".join(action.choices or ()) or str(action.metavar) for action in own if not action.option_strings
        ]
        yield from (
            f".SS {plain(' '.join([words, *operands]))}",
            plain(f"{(parser.description or '')[:1].upper()}{(parser.description or '')[1:]}."),
        )
        yield from (line for action in own if action.option_strings or action.help for line in _option(action))
        if parser.epilog:
            yield from (".PP", ".nf", *map(plain, parser.epilog.splitlines()), ".fi")
    yield from (
        ".SH EXIT STATUS",
        "0; 1 for a refusal or a finding; 2 for bad usage or input. That of \\fBrun\\fR is the job's.",
    )


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    purposes = ("size LSF and Slurm jobs", "the rules in /etc/jobfit/policy.yaml", "the facts in /etc/jobfit/site.yaml")
    for (page, source), purpose in zip(PAGES.items(), purposes):
        name, section = page[:-3], page[-2]
        lines = [
            f'.TH {name.upper()} {section} "" "jobfit {__version__}"',
            ".ad l",
            ".nh",
            ".SH NAME",
            f"{name} \\- {purpose}",
        ]
        lines += from_markdown((ROOT / source).read_text()) if source else from_parser()
        lines += [".SH SEE ALSO", plain(", ".join(other for other in PAGES if other != page))]
        (directory / f"{name}.{section}").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
