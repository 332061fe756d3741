"""A single-member etcd."""

from pathlib import Path

from queueledger.embedded.process import LOOPBACK, Process, Server, free_port
from queueledger.embedded.programs import find
from queueledger.sandbox.probes import answers
from queueledger.sandbox.programs import ETCD


class Etcd(Server):
    """etcd with its data in `directory`. `durable=False` is faster, but unsafe in a power cut."""

    def __init__(self, directory: Path, *, durable: bool = True) -> None:
        self.directory = directory.absolute()
        self.url = f"http://{LOOPBACK}:{free_port()}"
        self._peer_url = f"http://{LOOPBACK}:{free_port()}"
        self._durable = durable

    async def _start(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        command: list[str | Path] = [
            await find(ETCD),
            f"--data-dir={self.directory / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster=default={self._peer_url}",
            # etcd 3.4 does not support progress requests, which the API server's watch caches wait
            # for.
            "--experimental-watch-progress-notify-interval=1s",
            "--logger=zap",
            "--log-level=warn",
            *([] if self._durable else ["--unsafe-no-fsync"]),
        ]
        # An empty environment: etcd also takes its settings from ETCD_* variables.
        await self._launch(Process("etcd", command, self.directory / "etcd.log", env={}))

    async def _ready(self) -> bool:
        return await answers(f"{self.url}/health")
