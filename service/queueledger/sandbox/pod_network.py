"""Lets the API server's proxy for Services reach processes on loopback.

The proxy goes only to a Pod's address, and loopback cannot be one. So each process gets a Pod that
never runs, and the API server sends its connections to pods through a tunnel, as with Konnectivity.
"""

import asyncio
import secrets
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

import yaml

from queueledger.embedded.process import LOOPBACK, write_private
from queueledger.kube.client import Cluster
from queueledger.kube.resources import ENDPOINTS, PODS, SERVICES
from queueledger.sandbox.initial_objects import MANAGER

_POD_ADDRESS = "192.0.2.1"
"""Reserved for documentation. Nothing is ever sent to it."""


class PodNetwork:
    def __init__(self, directory: Path) -> None:
        self._config = directory / "egress.yaml"
        # An abstract socket, since the folder's path may be too long for one.
        self._socket = f"queueledger-{secrets.token_hex(16)}"
        self._ports: dict[bytes, int] = {}
        self.flag = f"--egress-selector-config-file={self._config}"
        """For kube-apiserver."""

    async def __aenter__(self) -> Self:
        transport = {"uds": {"udsName": f"@{self._socket}"}}
        connection = {"proxyProtocol": "HTTPConnect", "transport": transport}
        config = {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
        write_private(self._config, yaml.safe_dump(config))
        self._server = await asyncio.start_unix_server(self._tunnel, f"\0{self._socket}")
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()

    async def expose(self, cluster: Cluster, namespace: str, name: str, port: int) -> None:
        """Make port 443 of this Service lead to `port` on loopback."""
        self._ports[f"{_POD_ADDRESS}:{port}".encode()] = port
        metadata = {"namespace": namespace, "name": name}
        pod = {"schedulerName": "none", "containers": [{"name": "main", "image": "none"}]}
        address = {"ip": _POD_ADDRESS, "targetRef": {"kind": PODS.kind, **metadata}}
        subset = {"addresses": [address], "ports": [{"name": "https", "port": port}]}
        for resource, body in (
            (PODS, {"spec": pod}),
            (SERVICES, {"spec": {"ports": [{"name": "https", "port": 443}]}}),
            (ENDPOINTS, {"subsets": [subset]}),
        ):
            await cluster.apply(resource, {"metadata": metadata, **body}, manager=MANAGER)
        status = {"status": {"podIP": _POD_ADDRESS, "podIPs": [{"ip": _POD_ADDRESS}]}}
        await cluster.patch(PODS, name, status, namespace=namespace, subresource="status")

    async def _tunnel(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            _connect, target, *_ = (await reader.readuntil(b"\r\n\r\n")).split()
            try:
                theirs, ours = await asyncio.open_connection(LOOPBACK, self._ports[target])
            except KeyError, OSError:
                writer.write(b"HTTP/1.1 503 Connection refused\r\nContent-Length: 0\r\n\r\n")
                return
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(_copy(reader, ours), _copy(theirs, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
