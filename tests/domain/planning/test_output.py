import pytest
import yaml

from queueledger.cli.plan_output import print_manifests
from queueledger.domain.planning.effects import Effect, Outcome
from queueledger.domain.planning.report import Report


@pytest.mark.parametrize("odd", ["\n", "\r", "\x85", "\u2028", "\u2029", "\ufffe", "\uffff"])
def test_a_jobs_name_stays_within_its_comment(odd, capsys):
    """The name is that of an owner reference, which may be any text."""
    effect = Effect(f"team/a{odd}[text]{odd}#", "main", Outcome.EVICTED, "loses 1 of 1 pods")
    print_manifests(Report(effects=[effect]))
    printed = capsys.readouterr().out
    assert "EVICTS: team/a" in printed
    assert list(yaml.safe_load_all(printed)) == []
