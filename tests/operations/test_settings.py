"""Settings as people give them, and what must not come out again."""

import re

import pytest

from queueledger.domain.errors import FatalError, QueueledgerError
from queueledger.eventlog.kafka_security import security_of
from queueledger.settings import Settings
from queueledger.telemetry.logs import redacted
from tests.support.commands import ROOT, run
from tests.support.service import PROGRAM


def test_the_docs_list_every_setting_with_its_default():
    page = (ROOT / "docs/reference/configuration.md").read_text().partition("\n## Clients")[0]
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| *(.*?) *\|", page, re.MULTILINE))
    assert set(listed) == {name.upper() for name in Settings.model_fields}
    for name, field in Settings.model_fields.items():
        default = ",".join(field.default) if isinstance(field.default, list) else field.default
        if name != "data_dir":
            assert listed[name.upper()] == ("" if default in (None, "") else f"`{default}`"), name


def test_a_cost_center_label_must_be_recorded():
    assert Settings(labels="team").cost_center_label == "cost-center"
    assert Settings(labels="unit", cost_center_label="unit").cost_center_label == "unit"
    with pytest.raises(ValueError, match="add it to QUEUELEDGER_LABELS"):
        Settings(cost_center_label="unit")


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("postgres://u:p%40@db/x\n", "postgresql://u:p%40@db/x"),
        ("postgresql+asyncpg://u@a:1,[::1]:2/x", "postgresql://u@a:1,[::1]:2/x"),
        ("postgresql:///x?host=/run/pg&user=a@b", "postgresql:///x?host=/run/pg&user=a@b"),
        ("postgresql://db?connect_timeout=5&sslmode=require", "postgresql://db?sslmode=require"),
    ],
)
def test_ordinary_database_urls(given, used):
    assert Settings(database_url=given).database_url.get_secret_value() == used


@pytest.mark.parametrize("mark", "@/?#[")
def test_a_password_that_breaks_the_url_is_not_quoted(mark):
    with pytest.raises(QueueledgerError, match="percent-encoded") as refusal:
        Settings(database_url=f"postgresql://u:hunter{mark}two@db/x")
    assert "hunter" not in str(refusal.value)


async def test_nor_by_the_command_line():
    flag = "--database-url=postgresql://u:hunter/two@127.0.0.1/x"
    output = await run(PROGRAM.with_name("kubectl-queueledger"), "migrate", flag, check=False)
    assert "percent-encoded" in output
    assert "hunter" not in output


def test_logs_lose_their_secrets():
    settings = Settings(database_url="postgresql://u:long%2Fpassword@db", kafka_password="k" * 12)
    text = f"long/password {'k' * 12} postgresql://a:b@c Bearer e.y.J ?password=p&x"
    expected = "*** *** postgresql://a:***@c Bearer *** ?password=***&x"
    assert redacted(text, settings.secrets()) == expected


def test_a_kafka_password_is_never_sent_in_the_clear_unless_asked(tmp_path):
    login = {"kafka_username": "u", "kafka_password": "p"}
    assert security_of(Settings(**login))["security_protocol"] == "SASL_SSL"
    with pytest.raises(FatalError, match="KAFKA_PASSWORD"):
        security_of(Settings(kafka_username="u"))
    with pytest.raises(FatalError, match=r"KAFKA_CA_FILE .* No such file"):
        security_of(Settings(kafka_ca_file=tmp_path / "absent"))


async def test_bash_completes_a_command():
    script = await run(PROGRAM, "completion", "bash")
    function = re.search(r"complete .*-F (\S+)", script)[1]
    typed = 'COMP_WORDS=(queueledger doc); COMP_CWORD=1; COMP_LINE="queueledger doc"; COMP_POINT=15'
    shown = await run("bash", stdin=f'{script}\n{typed}; {function}; echo "${{COMPREPLY[@]}}"')
    assert shown.split() == ["doctor"]
