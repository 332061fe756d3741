"""`queueledger completion`."""

from typing import Literal

from queueledger.cli.main import app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a completion script, for example for `source <(queueledger completion bash)`."""
    print(app.generate_completion(shell=shell))
