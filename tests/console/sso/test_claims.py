"""The settings of single sign-on, and the users that they make of claims."""

import pytest
from pydantic import ValidationError

from queueledger.api.authorization import UnauthenticatedError
from queueledger.console.oidc.claims import caller_of
from queueledger.domain.errors import QueueledgerError
from queueledger.settings import Settings

ISSUER = "https://login.example/realm"


def settings(console_url="https://ledger.example", **oidc):
    oidc = {"issuer_url": ISSUER, "client_id": "console", **oidc}
    return Settings(console_url=console_url, **{f"oidc_{k}": v for k, v in oidc.items()})


def user(claims, **oidc):
    usual = {"iss": ISSUER, "aud": "console", "sub": "17", "email": "ann@example.com"}
    return caller_of(usual | claims, settings(**oidc)).user


@pytest.mark.parametrize(
    ("oidc", "name"),
    [
        ({}, f"{ISSUER}#17"),
        ({"username_prefix": "-"}, "17"),
        ({"username_prefix": "corp:"}, "corp:17"),
        ({"username_claim": "email"}, "ann@example.com"),
        ({"username_claim": "email", "username_prefix": "corp:"}, "corp:ann@example.com"),
    ],
)
def test_prefixes_are_those_of_kube_apiserver(oidc, name):
    found = user({"groups": ["unread"]}, **oidc)
    assert found == {"username": name, "groups": ["system:authenticated"]}


@pytest.mark.parametrize(("prefix", "given"), [(None, "system:masters"), ("sys", "tem:masters")])
def test_no_claim_gives_a_system_name(prefix, given):
    found = user({"groups": [given, "a"]}, groups_claim="groups", groups_prefix=prefix)
    assert found["groups"] == [f"{prefix or ''}a", "system:authenticated"]
    with pytest.raises(UnauthenticatedError, match="reserves"):
        user({"sub": given}, username_prefix=prefix or "-")


@pytest.mark.parametrize(
    ("claims", "oidc", "cause"),
    [
        ({"sub": ""}, {}, "no user name"),
        ({"sub": "a\0"}, {}, "no user name"),
        ({}, {"required_claims": "hd=example.com"}, "claim hd"),
        ({"hd": "other.example"}, {"required_claims": "hd=example.com"}, "claim hd"),
        ({"_claim_names": {"groups": "src1"}}, {"groups_claim": "groups"}, "too many"),
        ({}, {"issuer_url": "https://new.example"}, "has ended"),
        ({}, {"issuer_url": None, "client_id": None}, "has ended"),
        ({}, {"client_id": "con"}, "has ended"),
    ],
)
def test_refusals(claims, oidc, cause):
    with pytest.raises(UnauthenticatedError, match=cause):
        user(claims, **oidc)


def test_required_claims_admit_those_who_have_them():
    found = user({"hd": "example.com", "x": "a=b"}, required_claims="hd=example.com,x=a=b")
    assert found["username"] == f"{ISSUER}#17"


@pytest.mark.parametrize(
    "given",
    [
        {"issuer_url": "http://login.example"},
        {"issuer_url": "login.example"},
        {"issuer_url": f"{ISSUER}/.well-known/openid-configuration"},
        {"console_url": "http://ledger.example"},
        {"console_url": "https://example.com/ledger"},
        {"username_prefix": "system:serviceaccount:"},
        {"groups_prefix": "system:"},
        {"required_claims": "hd"},
    ],
)
def test_bad_settings_are_named(given):
    with pytest.raises(ValidationError, match=next(iter(given))):
        settings(**given)


def test_incomplete_settings_are_named():
    with pytest.raises(QueueledgerError, match="OIDC_CLIENT_ID and QUEUELEDGER_CONSOLE_URL"):
        Settings(oidc_issuer_url=ISSUER)


def test_settings_as_people_paste_them():
    given = settings("https://ledger.example/console/", client_secret="secret\n")
    assert (given.console_url, given.secrets()) == ("https://ledger.example", ["secret"])
