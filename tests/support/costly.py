"""The submissions that cost the submit service most: each shape of text that a parser handles, as large as it goes."""

from esub.lsf.syntax.parm import format_parm

OPTIONS = " ".join(f"--opt{n} val{n}" for n in range(30))
PIECES = (
    *(
        "a b\n",
        "a ",
        "a;",
        "$A ",
        "$A\n",
        "A=$A$A\n",
        "env ",
        "eval a;",
        "cd a\n",
        "./a.sh\n",
        "a <<E\nE\n",
        "<<a ",
        "$(",
        '"',
    ),
    *(
        '"a b" ',
        "\\",
        "'a' ",
        "`",
        "-a/",
        "/cromwell",
        "srun ",
        "srun --mem",
        "-Xmx1g ",
        "-m 1g ",
        "1.",
        "1",
        "a=",
        "#\n",
        " ",
    ),
    *(
        "tmpaaaaaa",
        "0123abc ",
        "seed=1 ",
        ".command.",
        "/call-a",
        "snakemake --allowed-rules a ",
        "#JOBFIT rerun\n",
        "\n",
        "a.b ",
    ),
)
FRAMES = (
    "#!/bin/sh\n{}",
    f'#!/bin/sh\nA="java -Xmx4g -jar a.jar {OPTIONS}"\n{{}}',
    "#!/bin/sh\nsolve {}",
    "#!/bin/sh\nsolve '{}'",
    "#!/usr/bin/python3\n{}",
    "#!/bin/sh\npython3 -c '{}'",
)
REQUIREMENTS = ("select[", "(", "rusage[mem=1] ", "mem>1&&", "rusage[mem=1:", "1*{", " ", "'", "a||", "[]")


def scripts(sizes=(16_000, 250_000)):
    for size in sizes:
        for frame in FRAMES:
            yield from (frame.replace("{}", piece * (size // len(piece))) for piece in PIECES)


def slurm(script="solve", **fields):
    return {"op": "slurm", "script": script, "job.min_mem_per_node": "4000", "job.work_dir": "/w", **fields}


def lsf(command="solve", **parm):
    values = {"LSB_SUB_RLIMIT_RSS": 4000, **{f"LSB_SUB_{name}": value for name, value in parm.items()}}
    return {"op": "lsf", "cwd": "/w", "parm": format_parm({**values, "LSB_SUB_COMMAND_LINE": command})}


def messages():
    for script in scripts():
        yield slurm(script)
    for piece in PIECES:
        text = piece * (250_000 // len(piece))
        yield lsf(text * 3)
        yield slurm(**{f"argument.{n}": text[:2000] for n in range(256)})
        for field in (
            "job.name",
            "job.work_dir",
            "job.partition",
            "job.features",
            "job.tres_per_node",
            "job.admin_comment",
        ):
            yield slurm(**{field: text})
        yield slurm(**dict.fromkeys(("env.JAVA_OPTS", "env.JOBFIT_HINT", "env.JOBFIT_SIGNATURE"), text))
        yield lsf(HOSTS=text, QUEUE=text, ADDITIONAL=text)
    for piece in REQUIREMENTS:
        for size in (4000, 250_000):
            yield lsf(RES_REQ=piece * (size // len(piece)))
            yield lsf(RES_REQ=f"select[{piece * (size // len(piece))}mem>4000] rusage[mem=4000]")
    yield slurm(**{"job.partition": ",".join(map(str, range(40_000)))})
    yield {"op": "lsf", "parm": "".join(f"LSB_SUB_{n}=1\n" for n in range(45_000)) + 'LSB_SUB_COMMAND_LINE="a"\n'}
