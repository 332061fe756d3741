"""Runs a kubeconfig's credential plugin as kubectl does.

kubernetes-asyncio's runner hides the plugin's prompts, and tells it nothing of the cluster.
"""

import asyncio
import os
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Annotated

import msgspec

from queueledger.domain.errors import QueueledgerError
from queueledger.kube.kubeconfig import ClusterConfig, ExecConfig

_EXTENSION = "client.authentication.k8s.io/exec"


class PluginError(QueueledgerError):
    def __init__(self, plugin: ExecConfig, problem: str) -> None:
        super().__init__(f"the credential plugin {plugin.command} {problem}")


class ExecStatus(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: ExecStatus


async def run_plugin(plugin: ExecConfig, cluster: ClusterConfig) -> ExecStatus:
    """The plugin shares our standard error, which is where it asks the user to sign in."""
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise PluginError(plugin, "needs a terminal as standard input")
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = {
        **os.environ,
        **{variable.name: variable.value for variable in plugin.env},
        "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode(),
    }
    try:
        child = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=env,
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
        )
    except OSError as error:
        problem = f"cannot be run: {error.strerror}. {plugin.install_hint}"
        raise PluginError(plugin, problem.rstrip(". \n")) from None
    try:
        output, _ = await child.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            child.kill()
        raise
    if child.returncode:
        raise PluginError(plugin, f"exited with status {child.returncode}")
    return _status_in(output, plugin)


def _cluster_info(cluster: ClusterConfig) -> dict[str, object]:
    authority = cluster.certificate_authority_data
    if cluster.certificate_authority and not authority:
        authority = b64encode(Path(cluster.certificate_authority).read_bytes()).decode()
    extensions = {each.name: each.extension for each in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": cluster.proxy_url,
    }
    return {key: info[key] for key in info if info[key]} | {"config": extensions.get(_EXTENSION)}


def _status_in(output: bytes, plugin: ExecConfig) -> ExecStatus:
    try:
        answer = msgspec.json.decode(output, type=_ExecCredential)
    except msgspec.DecodeError as error:
        raise PluginError(plugin, f"printed no ExecCredential: {error}") from None
    if answer.api_version != plugin.api_version:
        raise PluginError(plugin, f"answered in {answer.api_version}, not {plugin.api_version}")
    status = answer.status
    if not (status.token or (status.client_certificate_data and status.client_key_data)):
        raise PluginError(plugin, "gave neither a token nor a certificate with its key")
    return status
