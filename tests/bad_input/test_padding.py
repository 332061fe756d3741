"""Input that is mostly padding is refused after a bounded amount of it."""

import gzip
import io
from pathlib import Path

import pytest

from queueledger.audit.archive import verify_archive
from queueledger.billing.importing import csv_reader
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.domain.errors import InputError, QueueledgerError

STORED = Path(__file__).parents[1] / "audit" / "stored"
PLAIN = gzip.decompress((STORED / "v1" / "archive.jsonl.gz").read_bytes())
HEADER, FIRST, REST = PLAIN.split(b"\n", 2)
MIB = 2**20


def with_file_name(name):
    packed = gzip.compress(PLAIN)
    return packed[:3] + b"\x08" + packed[4:10] + name + b"\0" + packed[10:]


PADDED = {
    "blank lines": (lambda: gzip.compress(HEADER + b"\n" * 64 * MIB, 1), "blank lines"),
    "blank lines at the end": (lambda: PLAIN + b"\r\n" * MIB, "blank lines"),
    "a long blank line": (lambda: PLAIN + b" " * MIB + b"\n", "blank lines"),
    "spaces in a line": (lambda: b"\n".join([HEADER, FIRST + b" " * MIB, REST]), "is padded"),
    "zeros": (lambda: gzip.compress(PLAIN) + bytes(2 * MIB), "unpacks to nothing"),
    "empty members": (lambda: gzip.compress(b"") * 100_000, "unpacks to nothing"),
    "a long file name": (lambda: with_file_name(b"x" * 2 * MIB), "unpacks to nothing"),
}


@pytest.mark.parametrize("kind", PADDED)
def test_a_padded_archive_is_refused(kind, tmp_path):
    content, cause = PADDED[kind]
    (tmp_path / "archive").write_bytes(content())
    with pytest.raises(QueueledgerError, match=cause):
        verify_archive(tmp_path / "archive")


def test_what_editors_and_packers_add_is_read(tmp_path):
    members = b"".join(map(gzip.compress, PLAIN.splitlines(keepends=True)))
    for content in PLAIN.replace(b"\n", b"\r\n\r\n"), members + bytes(10240), with_file_name(b"a"):
        (tmp_path / "archive").write_bytes(content)
        assert verify_archive(tmp_path / "archive").digest


@pytest.mark.parametrize("filler", ["\n", ",,,,\n", "#\n", "name,namespace,queue,start,end\n"])
def test_a_csv_file_of_skipped_rows_is_refused(filler, monkeypatch):
    def rows(text):
        return list(Sheet(io.BytesIO(f"name,namespace,queue,start,end\n{text}".encode()), None))

    monkeypatch.setattr(csv_reader, "MAX_SKIPPED_ROWS", 100)
    assert len(rows(f"a,b,c,d,e\n{filler}" * 1000)) == 1000
    with pytest.raises(InputError, match="line 102: the file has too many blank rows"):
        rows(filler * 1000)
    monkeypatch.setattr(csv_reader, "MAX_SKIPPED_CHARACTERS", 1500)
    with pytest.raises(InputError, match="line 3: the file has too many blank rows"):
        rows(f"{' ' * 900}{filler}" * 10)
