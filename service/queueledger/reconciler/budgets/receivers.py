"""The administrator's file of alert receivers. Their URLs hold secrets, so no error quotes it."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
import yaml
from msgspec import UNSET, Meta, UnsetType

from queueledger.domain.errors import InputError

MAX_RECEIVERS = 200
_SHAPE = (
    "each receiver needs a name of lower-case letters, digits and hyphens, and a url, "
    "and may have the lists tenants and budgets"
)


class Receiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]{0,62}\Z")]
    url: str
    tenants: frozenset[str] | UnsetType = UNSET
    budgets: frozenset[str] | UnsetType = UNSET

    def __repr__(self) -> str:
        return f"Receiver({self.name})"

    def wants(self, budget: str, tenant: str) -> bool:
        if self.tenants is UNSET and self.budgets is UNSET:
            return True
        return bool(tenant and tenant in (self.tenants or ())) or budget in (self.budgets or ())


def read_receivers(path: Path) -> list[Receiver]:
    try:
        receivers = msgspec.convert(yaml.safe_load(path.read_bytes()) or [], list[Receiver])
    except OSError as error:
        # Somebody may have given a URL in place of the path.
        raise InputError(f"cannot read ALERT_RECEIVERS_FILE: {error.strerror}") from None
    except msgspec.ValidationError as error:
        index = re.search(r"at `\$\[(\d+)\][^`]*`$", str(error))
        what = f"receiver {int(index[1]) + 1} is invalid" if index else "it must be a list"
        raise InputError(f"{path}: {what}; {_SHAPE}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} is not valid YAML{where}; put each url in quotes") from None
    names = [each.name for each in receivers]
    if len(names) > MAX_RECEIVERS:
        raise InputError(f"{path} has more than {MAX_RECEIVERS} receivers")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"{path} has more than one receiver named {', '.join(repeated)}")
    return receivers
