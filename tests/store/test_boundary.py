"""import-linter keeps the database libraries in `store`, but SQL text needs no import."""

import re
from pathlib import Path

import queueledger

ROOT = Path(queueledger.__file__).parent
SQL = re.compile(
    r"\b(SELECT|INSERT INTO|DELETE FROM|UPDATE \w+ SET|SET LOCAL|CREATE TEMP\w*)\s"
    r"|\b(driver|connection|ledger)\.(execute|exec_|fetch|scalar|copy_)\w*\("
)


def test_only_the_store_has_sql():
    found = (path for path in ROOT.rglob("*.py") if SQL.search(path.read_text()))
    assert {path.relative_to(ROOT).parts[0] for path in found} == {"store"}
