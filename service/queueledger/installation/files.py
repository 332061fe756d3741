"""The manifests, which the Helm chart shares."""

from pathlib import Path

import yaml

from queueledger.cluster.client import Object

MANAGER = "queueledger-install"
_ROOT = Path(__file__).parent / "manifests"


def manifests(folder: str) -> list[Object]:
    paths = sorted((_ROOT / folder).glob("*.yaml"))
    return [document for path in paths for document in yaml.safe_load_all(path.read_bytes())]
