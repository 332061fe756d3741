"""What someone who can write the database might do to a log that ends in a close.

Each forgery edits the lines of an archive, and leaves the chain to `rewrite`.
"""

import json
import re

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.signing.close_signature import StatementHashes, signed
from tests.audit.support import recompute_chain


def of_kind(lines, kind):
    return [line for line in lines[1:] if f'"kind":"{kind}"' in line.get("event", "")]


def last_close(lines):
    """The events of its statements, and its own."""
    close = of_kind(lines, "Close")[-1]
    name = f'"name":"{json.loads(close["event"])["id"]}/'
    return [line for line in of_kind(lines, "Statement") if name in line["event"]], close


def replace_once(lines, old, new):
    [line] = [line for line in lines if old in line["event"]]
    line["event"] = line["event"].replace(old, new)


def change_a_line(lines):
    replace_once(
        last_close(lines)[0],
        '"amount":"12.00","cluster":"test","namespace":"ns"',
        '"amount":"2.00","cluster":"test","namespace":"ns"',
    )


def change_only_an_adjustment(lines):
    """The next close would bill it again, since it no longer looks like the one that was billed."""
    replace_once(of_kind(lines, "Adjustment"), '"amount":"-1.50"', '"amount":"-9.50"')


def forge_an_adjustment(lines):
    """With its statement line and the close's cut, so that the bill follows from the log."""
    parts, close = last_close(lines)
    for events in (of_kind(lines, "Adjustment"), parts):
        replace_once(events, '"amount":"-1.50"', '"amount":"-9.50"')
    before = {line["chain"]: line for line in lines[1:]}
    recompute_chain(lines)
    for head, line in before.items():
        close["event"] = close["event"].replace(head, line["chain"])


def strip(lines):
    close = last_close(lines)[1]
    close["event"], count = re.subn(r',"manifest":.*', "}", close["event"])
    assert count == 1


def forge_and_strip(lines):
    forge_an_adjustment(lines)
    strip(lines)


def forge_and_sign_again(lines):
    forge_and_strip(lines)
    (parts, close), hashes = last_close(lines), StatementHashes()
    for line in parts:
        hashes.add(json.loads(line["event"])["data"]["fact"]["tenant"], line["event"].encode())
    key = Ed25519PrivateKey.generate()
    close["event"] = signed(close["event"].encode(), hashes.by_tenant(), key).decode()


def drop_the_last_close(lines):
    parts, close = last_close(lines)
    for line in (*parts, close):
        lines.remove(line)


def drop_a_statement(lines):
    lines.remove(last_close(lines)[0][0])


def append_a_newer_statement(lines):
    """The fold takes it in place of the signed one, which stays. Its kind has an escape."""
    parts, close = last_close(lines)
    text = (
        parts[0]["event"].replace('"12.00"', '"2.00"').replace('"Statement"', r'"\u0053tatement"')
    )
    text = text.replace('"data":{', '"data":{"resourceVersion":"1",')
    lines.insert(lines.index(close) + 1, {**close, "offset": close["offset"] + 1, "event": text})
