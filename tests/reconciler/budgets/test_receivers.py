"""The file of receivers: who gets what, and that no error quotes a URL."""

import sys

import pytest

from queueledger.domain.errors import InputError
from queueledger.reconciler.budgets.notifier import notify
from queueledger.reconciler.budgets.receivers import read_receivers
from tests.support.commands import run

URL = "json://127.0.0.1/hunter2"


def read(tmp_path, text):
    (path := tmp_path / "receivers.yaml").write_text(text)
    return read_receivers(path)


def test_a_receiver_gets_every_alert_unless_it_names_tenants_or_budgets(tmp_path):
    receivers = read(
        tmp_path,
        f"""
        - {{name: finance, url: "{URL}"}}
        - {{name: vision, url: "{URL}", tenants: [vision], budgets: [pool]}}
        - {{name: nobody, url: "{URL}", tenants: []}}
        """,
    )
    alerts = ("any", "vision"), ("pool", ""), ("other", "speech")
    told = [[each.name for each in receivers if each.wants(*alert)] for alert in alerts]
    assert told == [["finance", "vision"], ["finance", "vision"], ["finance"]]
    assert "hunter2" not in repr(receivers)
    assert read(tmp_path, "# Nobody yet.") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (URL, "it must be a list"),
        (f"- {URL}", "receiver 1 is invalid"),
        (f"- {{name: a, url: x}}\n- {{name: b, url: x, '{URL}': c}}", "receiver 2 is invalid"),
        (f"- {{name: '{URL}', url: x}}", "receiver 1 is invalid"),
        (f"- {{name: a, url: '{URL}', tenants: }}", "receiver 1 is invalid"),
        (f"- name: a\n  url: {URL}: x", "not valid YAML at line 2"),
        (f"- {{name: a, url: '{URL}'}}\n" * 2, "more than one receiver named a"),
        ("".join(f"- {{name: r{n}, url: x}}\n" for n in range(201)), "more than 200"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_not_quoted(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(tmp_path, text)
    assert "hunter2" not in str(refusal.value)


async def test_urls_are_checked_without_sending():
    invalid = "Apprise does not accept its URL"
    assert await notify([URL, "slak://hunter2", ""], None) == [None, invalid, invalid]


async def test_the_reconcilers_own_process_never_loads_apprise():
    code = "import sys, queueledger.reconciler.budgets.dispatcher; print('apprise' in sys.modules)"
    assert (await run(sys.executable, "-c", code)).strip() == "False"
