"""A Prometheus server."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from queueledger.embedded.process import LOOPBACK, Process, Server, free_port
from queueledger.embedded.programs import find
from queueledger.sandbox.probes import answers
from queueledger.sandbox.programs import PROMETHEUS


class Prometheus(Server):
    """Prometheus with its data in `directory`. `configuration` is the content of prometheus.yml."""

    def __init__(self, directory: Path, configuration: Mapping[str, object]) -> None:
        self.directory = directory.absolute()
        self._address = f"{LOOPBACK}:{free_port()}"
        self.url = f"http://{self._address}"
        self._configuration = configuration

    async def _start(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = self.directory / "prometheus.yml"
        file.write_text(yaml.safe_dump(self._configuration))
        command: list[str | Path] = [
            await find(PROMETHEUS),
            f"--config.file={file}",
            f"--storage.tsdb.path={self.directory / 'data'}",
            # It takes samples that are up to half of this older than its newest.
            "--storage.tsdb.min-block-duration=1d",
            f"--web.listen-address={self._address}",
        ]
        await self._launch(
            Process("Prometheus", command, self.directory / "prometheus.log", env={})
        )

    async def _ready(self) -> bool:
        return await answers(f"{self.url}/-/ready")
