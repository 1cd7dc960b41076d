"""Prints the bash completion."""

from __future__ import annotations

from commands import arguments, subcommands, walk

SCRIPT = """\
# bash completion for jobfit
_jobfit() {
    local command=jobfit word previous= offers current=${COMP_WORDS[COMP_CWORD]}
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word == -- ]] && return
        case "$command $word" in
            %(commands)s) [[ $previous =~ ^--(site|policy|state)$ ]] || command="$command $word" ;;
        esac
        previous=$word
    done
    case "$command $previous" in
%(values)s
        *) case "$command:${current:0:1}" in
%(words)s
        esac ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$offers" -- "$current")
}
complete -o default -F _jobfit jobfit"""


def main() -> None:
    values, words = [], []
    for command, parser in walk():
        options = [action for action in arguments(parser) if action.option_strings]
        for action in (action for action in options if action.nargs != 0):
            values.append(
                f'        "{command} {action.option_strings[-1]}") offers="{" ".join(action.choices or ())}" ;;'
            )
        named = [choice for action in arguments(parser) if not action.option_strings for choice in action.choices or ()]
        words.append(
            f'            "{command}:-") offers="{" ".join(action.option_strings[-1] for action in options)}" ;;'
        )
        words.append(f'            "{command}:"*) offers="{" ".join([*subcommands(parser), *named])}" ;;')
    commands = " | ".join(f'"{command}"' for command, _ in walk())
    print(SCRIPT % {"commands": commands, "values": "\n".join(values), "words": "\n".join(words)})


if __name__ == "__main__":
    main()
