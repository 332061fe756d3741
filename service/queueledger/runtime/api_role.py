"""The API and the console. As a program, this is the child that `api_process` starts."""

import logging
import os
import socket
from contextlib import aclosing
from pathlib import Path

import msgspec

from queueledger.api.app import build_app
from queueledger.api.authorization import Access
from queueledger.api.backend import Backend
from queueledger.api.cluster_check import ClusterCheck
from queueledger.api.logins import keep_deleting_expired
from queueledger.api.node_watch import NodeWatch
from queueledger.api.probes import AnswerProbe
from queueledger.api.service_proxy import ServiceProxyHeaders
from queueledger.compaction.retention import Retention
from queueledger.compaction.schedule import keep_compacting
from queueledger.console.app import add_console
from queueledger.garbage_collection import collect_garbage_seldom
from queueledger.gpu_activity.sampler import keep_sampling
from queueledger.kube.cache import ClusterCache
from queueledger.runtime import http
from queueledger.runtime.api_process import HANDOVER, Handover, listen_at
from queueledger.runtime.cluster_access import open_cluster
from queueledger.runtime.probes import Probes, ask, readiness
from queueledger.runtime.process import run_roles
from queueledger.runtime.stores import Stores
from queueledger.settings import Role, Settings
from queueledger.signing.key_stores import KeyStore, KeyStoreError, open_key_store
from queueledger.supervision import ProbeAnswer, Supervisor, together

logger = logging.getLogger(__name__)


async def serve_api(
    cache: ClusterCache, stores: Stores, listener: socket.socket, answer_probe: AnswerProbe
) -> None:
    nodes = NodeWatch(
        cache.cluster, cache.settings.scheduler_names, cache.settings.node_class_label
    )
    async with aclosing(nodes), open_key_store(cache.settings) as keys:
        backend = Backend(
            cache.settings, cache.cluster, stores.database, stores.log, Access(cache), keys, nodes
        )
        app = build_app(backend, answer_probe)
        add_console(app)
        app.add_middleware(ClusterCheck, server=str(cache.cluster.configuration.host))
        app.add_middleware(ServiceProxyHeaders)
        collect_garbage_seldom()  # Again, for the modules that have been imported since.
        retention = Retention(cache.settings, stores.database, stores.log, stores.topic)
        await together(
            http.serve(app, listener, cache.settings.cert_dir),
            _create_key(keys),
            keep_deleting_expired(cache.cluster),
            keep_sampling(cache.settings, stores.database, stores.log),
            keep_compacting(stores.database, cache.settings.compaction_seconds, retention),
        )


async def _create_key(keys: KeyStore) -> None:
    """At the start, so that it can be backed up and handed out before the first close."""
    try:
        await keys.load_or_create()
    except KeyStoreError as error:
        logger.warning("no month can be closed while this lasts: %s", error)


async def _run_as_child(settings: Settings, handover: Handover) -> None:
    async def from_parent(path: str, part: str) -> ProbeAnswer:
        answer = await ask(Path(handover.parent_socket), path, {"part": part})
        return answer or readiness(["main process"])

    supervisor = Supervisor(exit_on_fatal=True)
    async with open_cluster(settings, supervisor) as cache, Stores.open(settings) as stores:
        if stores.embedded and handover.private_database_port:
            stores.embedded.port = handover.private_database_port
        await together(
            serve_api(cache, stores, socket.socket(fileno=handover.listener), from_parent),
            Probes(supervisor).serve(listen_at(Path(handover.own_socket))),
        )


def _main() -> None:
    handover = msgspec.json.decode(os.environ.pop(HANDOVER), type=Handover)
    settings = Settings(**handover.settings)  # type: ignore[arg-type]
    run_roles(settings, [Role.API], _run_as_child(settings, handover))


if __name__ == "__main__":
    _main()
