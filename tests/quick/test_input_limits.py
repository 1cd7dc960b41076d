"""Every input passes within its limit, and is refused with the remedy beyond it."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc

import pytest

from jobcore.errors import InputError
from jobcore.site import strict_yaml
from jobcore.site.loader import load_site
from jobcore.site.model import Site
from jobfit import cli
from jobfit.logs import log, node_lists
from jobfit.logs.tables import json_records, lines

CSV = b"name,peak_mib,elapsed_s\n"
JOB = {"name": "fit", "peak_mib": 123456, "elapsed_s": 60}


@pytest.fixture
def read(tmp_path):
    def jobs(data):
        (tmp_path / "log").write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(log.Log(tmp_path / "log", Site()))

    return jobs


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "log", "wb") as file:
        file.truncate(lines.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over 32 GiB; split it"):
        list(log.Log(tmp_path / "log", Site()))


def test_the_size_limit_is_of_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="split it"):
        read(gzip.compress(CSV + b"fit,1,1\n" * 200))


def test_a_gzip_file_may_not_unpack_to_any_size(read):
    with pytest.raises(InputError, match="over 200 times its size"):
        read(gzip.compress(CSV) + gzip.compress(b" " * 100_000 + b"\n") * 200)


def test_blank_lines_do_not_go_on_for_ever(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BLANK_LINES", 10)
    assert len(read(CSV + b"fit,1,1\n\n" * 100)) == 100
    with pytest.raises(InputError, match="blank lines"):
        read(CSV + b"\n" * 100)


def test_bad_rows_do_not_go_on_for_ever_after_a_good_one(read, monkeypatch):
    monkeypatch.setattr(log, "MAX_BAD", 10)
    with pytest.raises(InputError, match=r"log:3: .* rows are bad"):
        read(CSV + b"fit,1,1\n" + b"fit,x,1\n" * 100)


def test_few_long_lines_are_held_to_tell_the_format(tmp_path):
    text = io.StringIO(("x" * (lines.MAX_LINE - 1) + "\n") * 9)
    held = lines.Lines(tmp_path, text)
    assert (len(held.head), len(list(held))) == (5, 9)


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, bz2.compress], ids=["gzip", "xz", "bzip2"])
def test_a_packed_file_is_read_unless_it_is_damaged_or_out_of_proportion(read, pack):
    assert read(pack(CSV)) == read(CSV)
    with pytest.raises(InputError, match="damaged"):
        read(pack(CSV)[:-9])
    with pytest.raises(InputError, match="200 times"):
        read(pack(CSV) + pack((b" " * 999 + b"\n") * 100) * 50)


def test_another_packing_is_named(read):
    with pytest.raises(InputError, match="zstdcat"):
        read(b"\x28\xb5\x2f\xfd" + CSV)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([JOB] * 3),
        json.dumps({"about": {"jobs": [1]}, "jobs": [JOB] * 3, "count": 3}, indent=2),
        json.dumps({"jobs": [JOB]}) + json.dumps({"jobs": []}) + json.dumps({"jobs": [JOB] * 2}),
        "\n".join([json.dumps(JOB)] * 3),
        "\n\n" + json.dumps([JOB] * 3),
        "sacct: warning: old version\n" + json.dumps([JOB] * 3),
    ],
)
@pytest.mark.parametrize("piece", [40, 41, 47, 1 << 20])
def test_json_gives_the_same_jobs_wherever_it_is_cut_into_pieces(read, monkeypatch, text, piece):
    monkeypatch.setattr(lines, "MAX_LINE", piece)
    assert [job.peak_mib for job in read(text)] == [123456] * 3


def test_a_key_that_only_a_late_record_has_is_read(read):
    assert read(json.dumps([*[JOB] * 600, {**JOB, "cpus": 4}]))[-1].request.resources.cpus == 4


def test_json_that_is_cut_anywhere_is_refused(read):
    text = json.dumps({"jobs": [JOB, JOB]})
    for end in range(2, len(text)):
        with pytest.raises(InputError, match="damaged or cut short"):
            read(text[:end])


def test_json_takes_no_more_memory_as_it_grows(tmp_path):
    (tmp_path / "log").write_text('{"jobs": [' + ",".join([json.dumps({"name": "x" * 100_000})] * 400) + "]}")
    tracemalloc.start()
    with lines.open_lines(tmp_path / "log") as text:
        count = sum(1 for _ in json_records.JsonRecords(text, ["jobs"], ""))
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, most < 10 << 20) == (400, True)


@pytest.mark.parametrize("start", ['{"jobs": [{"steps": [', '{"meta": [', "[{},[", '{"a": 1} ["', '{"a": 1}\n{"b": ['])
def test_one_record_of_json_may_not_fill_the_memory(read, monkeypatch, start):
    monkeypatch.setattr(json_records, "MAX_VALUES", 1000)
    with pytest.raises(InputError, match="1,000 values"):
        read(start + "{}," * 1_000_000)


def test_hosts_are_counted_over_all_server_types(tmp_path):
    kinds = "".join(f"  t{n}: {{hosts: 'n{n}-[1-20000]'}}\n" for n in range(500))
    (tmp_path / "site.yaml").write_text(f"server_types:\n{kinds}")
    with pytest.raises(InputError, match=r"site\.yaml:7: .*at most 100,000 hosts"):
        load_site(tmp_path / "site.yaml")


def test_a_range_may_not_multiply_a_long_name(tmp_path):
    (tmp_path / "site.yaml").write_text(f"server_types: {{a: {{hosts: '{'n' * 500_000}[1-20000]'}}}}")
    with pytest.raises(InputError, match="255 characters"):
        load_site(tmp_path / "site.yaml")


@pytest.mark.parametrize(
    "text", ["NodeName=n[1-9] CPUs=1 RealMemory=999\n" * 9, "NODELIST|CPUS|MEMORY\n" + "n[1-9]|1|999\n" * 9]
)
def test_a_list_of_nodes_may_not_repeat_its_ranges_for_ever(monkeypatch, text):
    monkeypatch.setattr(node_lists, "_MOST_MENTIONS", 50)
    with pytest.raises(InputError, match="over 50 times"):
        node_lists.nodes_in(text, "sinfo")


def test_an_apostrophe_in_a_word_is_no_typographic_quote(tmp_path):
    (tmp_path / "policy.yaml").write_text("warn: Don\u2019t do that\n")
    assert strict_yaml.load(tmp_path / "policy.yaml").entries()["warn"].text() == "Don\u2019t do that"


def test_a_script_past_the_limit_is_refused(tmp_path, capsys):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n" + "#SBATCH --mem=4G\n" * 250_000)
    assert cli.dispatch(["--state", str(tmp_path), "explain", "--", "sbatch", str(tmp_path / "job.sh")]) == 2
    assert "job.sh: a job script may be 4 MiB long" in capsys.readouterr().err


@pytest.mark.parametrize("scheduler", ["sbatch", "bsub"])
def test_a_script_on_stdin_past_the_limit_is_refused(scheduler, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"#!/bin/sh\n" + b"#" * (4 << 20))))
    assert cli.dispatch(["--state", str(tmp_path), "explain", "--", scheduler]) == 2
    assert "stdin: a job script may be 4 MiB long" in capsys.readouterr().err
