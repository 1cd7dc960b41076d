"""No argument, value of a variable or name of a file is stored, whatever the script and however it is read."""

import base64
import random
import shlex

import pytest

from esub.request import Work
from esub.signature.identify import identify
from jobcache.shared_fs import spool
from jobcache.store import collector
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import decide

SECRET = "hunter"
# In each line, % is a secret, and so are the script's parameters and $GIVEN.
SHELL_LINES = r"""
./solve % --key % --key=% -k% < %.txt > %.out
NAME=% ./solve $NAME $1 $GIVEN
/opt/%/bin/solve /data/%/%
diff <(sort %) %
./solve 2> >(tee %) %
shift; "$@"
shift 2; exec $1
run() { $1 $2; }; run solve %
set -- solve; $1
DIR="/opt/% %"; "$DIR/solve"
TOOL="/opt/% a/solve"; "$TOOL"
ARGS="fit.py /data/%"; python $ARGS
X="$(lookup "a %")"
X=${Y:-a %}
EMPTY=; $EMPTY %
case $1 in (%) ./solve;; %|%) ./solve;; esac
list=(% %); for x in % %; do ./solve $x; done
[[ $1 == % || ( $2 == % ) ]] && ./solve
(( % > 1 )) && ./solve
ls @(%|%)
cat <<!↵% %↵!
cat <<'END OF IT'↵% %↵END OF IT
cat <<END↵% %↵END
./solve \ ↵  %
./solve \↵  # --old \↵  %
./solve # first; % next
echo "unclosed↵% %
srun --comment % ./solve
srun --task-prolog %.sh ./solve
srun --qos %
mpirun --unheard-of % ./solve
mpirun -configfile %
timeout --unheard-of % 5 ./solve
flock lock -c "./solve /data/%"
env --unheard-of % ./solve
docker run --unheard-of % image solve
apptainer exec --unheard-of % %.sif solve
docker run -e KEY=% -v /%:/% image %
conda run --unheard-of % solve
torchrun --config %.py fit.py
python --check-hash-based-pycs % fit.py
python - % <<END↵pass↵END
python -mpackage %.py
python -uc % %
python $SCRIPT %
perl -ne % %
perl -pe s/a/%/ %.pl
R --no-save --args % < fit.R
bash -s % < /dev/null
bash --rcfile % other.sh
java @options %
java -cp lib $MAIN %
java --source % Main.java
a.b=/data/%
"""
CSH_LINES = r"""
if ( $1 == 1 ) then↵./solve $2↵else if ( $2 != % && $GIVEN == % ) then↵./solve↵endif
if ($1 =~ %*) ./solve
if ( ! -e $1 || $2 ) exit 1
if $1 == % then↵endif
foreach name ( $1 % $2 )↵./solve $name↵end
foreach name ($*)↵./solve↵end
while ( $1 > 0 )↵./solve↵end
switch ( $1 )↵case %:↵./solve↵breaksw↵default:↵endsw
set list = ( % $1 )
set list = ( a \↵  % )
setenv KEY %
@ n = ( $1 + % )
goto %↵%:
for name (% $1) ./solve
"""
OTHER_LINES = """
% = 1
print(%)
% %
"""
SHELLS = ("#!/bin/sh", "#!/bin/bash", "#!/usr/bin/env zsh", "#!/bin/csh -f", "#!/usr/bin/env tcsh")
OTHERS = ("#!/usr/bin/python3", "#!/usr/bin/env -S perl -w", "#!/usr/bin/fish", "\ufeff#!/usr/bin/ruby", " #!/bin/awk")
POLICY = "rules: [{reservation: predicted, walltime: planned, set: {pre_exec: check}}]"


def lines_of(text):
    return [line.replace("↵", "\n") for line in text.strip().split("\n")]


LINES = lines_of(SHELL_LINES) + lines_of(CSH_LINES)


def secret(seeded):
    return seeded.choice(["{}", "{}", "{}2", "a_{}", "{}.dat"]).format(SECRET)


def decisions(first_line, lines, seeded, directory):
    """The script's decisions, as it is called, piped in and submitted with secrets all around it."""
    script = "\n".join([first_line, *lines, ""]).replace("%", SECRET)
    (directory / "wrapper").write_text(script)
    words = [secret(seeded) for _ in range(3)]
    given = f"GIVEN={secret(seeded)}"
    environment = {"JOBFIT_RERUN": f"checkpoint={SECRET}", "JAVA_OPTS": f"-Dkey={SECRET}"}
    if seeded.random() < 0.2:
        environment["JOBFIT_SIGNATURE"] = SECRET
    for line in (
        f"bsub -M 4000 -W 60 -J {SECRET} -o {SECRET} -E {SECRET} -env all,{given} ./wrapper {shlex.join(words)}",
        f"sbatch --mem=4000 -t 60 -J {SECRET} --comment={SECRET} --export=ALL,{given} wrapper {shlex.join(words)}",
        f"sbatch --mem=4000 --wrap 'srun csh wrapper {shlex.join(words)}'",
        "bsub -M 4000",
    ):
        if script.startswith("#!") or not line.endswith(f"{given} wrapper {shlex.join(words)}"):  # or sbatch refuses it
            yield script, line, decide(line, POLICY, environment=environment, stdin=script)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    (tmp_path / SECRET).mkdir()
    monkeypatch.chdir(tmp_path / SECRET)
    return tmp_path / SECRET


@pytest.mark.parametrize("line", LINES)
def test_a_secret_in_one_line_is_in_no_label(line, directory):
    for _, submitted, result in decisions("#!/bin/sh", [line], random.Random(1), directory):
        assert SECRET not in result.decision.label, submitted


def test_no_planted_secret_is_in_anything_that_is_stored(directory, tmp_path):
    seeded, records = random.Random(25), []
    for _ in range(150):
        first_line = seeded.choice(SHELLS + OTHERS)
        lines = seeded.sample(LINES + lines_of(OTHER_LINES) * 20 * (first_line in OTHERS), seeded.randint(1, 4))
        lines.sort(key=lambda line: "unclosed" in line)  # a later quote would close it
        for script, submitted, result in decisions(first_line, lines, seeded, directory):
            tag = base64.urlsafe_b64decode(result.environment["JOBFIT_TAG"].split(".")[1] + "==")
            assert SECRET not in f"{result.decision} {tag}", (submitted, script)
            records.append(result.decision)
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    spool.write_batch(places.spool, records)
    collector.collect(places)
    stored = b"".join(path.read_bytes() for path in places.state.rglob("*") if path.is_file())
    assert (b"solve" in stored, SECRET.encode() in stored) == (True, False)


@pytest.mark.parametrize(
    ("script", "label"),
    [
        ("#!/bin/csh\nif ( $1 == 1 ) then\n  ./prepare\nendif\nif ( $2 ) ./solve $1\n", "prepare, solve"),
        ("#!/bin/tcsh\nswitch ( $1 )\ncase a:\n  foreach x ( $* )\n    solve $x\n  end\n  breaksw\nendsw\n", "solve"),
        ('#!/bin/sh\nHERE="$(cd "$(dirname "$0")" && pwd)"\nsolve <(zcat a) b\n', "solve, zcat"),
        ('#!/bin/sh\nexec "$@"\n', "first"),
        ('#!/bin/sh\nshift\nexec "$@"\n', "wrapper"),
        ("#!/bin/sh\nsrun --unheard-of solve a\n", "srun"),
        ("#!/bin/sh\nsrun -u --exclusive solve a\nRscript --unheard-of fit.R a\n", "solve, fit.R"),
    ],
)
def test_the_label_has_the_programs_that_are_sure_or_else_what_starts_them(script, label):
    assert identify(Work("./wrapper first second", cwd="/p"), {"/p/./wrapper": script}.get).label == label


def test_a_signature_named_by_program_still_tells_apart_those_that_the_label_leaves_out():
    policy = "rules: [{signature: '{program}'}]"
    one, other, sure = (
        decide(f"bsub {command}", policy).decision for command in ("srun --new solve a", "srun --new mesh a", "solve")
    )
    assert (one.label, other.label) == ("srun", "srun")
    assert sure.signature == one.signature != other.signature
