"""Stands in for `demo` and `sandbox` in the container image, which leaves them out."""

from typing import Annotated

from cyclopts import Parameter

from queueledger.domain.errors import FatalError


def refuse(*_arguments: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)]) -> None:
    """Not in the container image. Run `pip install .` in queueledger's source to get it."""
    raise FatalError(
        "the container image has neither the demo nor the sandbox: "
        "run `pip install .` in queueledger's source to get them"
    )
