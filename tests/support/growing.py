"""Jobs that grow to nearly their whole request as fast as they can, each in another way."""


def ways_to_grow(workload, mib):
    return {
        "malloc": f"{workload} hold {mib} 2000",
        "populate": f"{workload} populate {mib} 2000",
        "tmpfs": f"f=$(mktemp -p /dev/shm) && head -c {mib}M /dev/zero >$f && sleep 2 && rm $f",
        "fork": f"{workload} grow {mib} 0 4",
    }


def after_gate(gate, command):
    """It prints `done` only if the command has ended well."""
    return f"until [ -e {gate} ]; do sleep 0.2; done; {command} && echo done"
