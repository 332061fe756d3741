"""The console as it is deployed: replicas of the API behind an HTTPS proxy."""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

from queueledger.embedded.process import LOOPBACK, Process
from queueledger.embedded.programs import Program, find
from queueledger.kube.client import Cluster
from queueledger.kube.resources import NAMESPACES
from queueledger.sandbox.probes import answers
from tests.support.money import card, rate, served_ledger
from tests.support.objects import ROLE_BINDINGS, ROLES, create_namespace, unique
from tests.support.service import Service
from tests.support.story import Story, at

CADDY = Program("caddy", "caddy", "2.11.2", (2, 6), version_args=("version",))


@asynccontextmanager
async def https_proxy(folder, tls, port, upstreams, probe):
    """Caddy, which gives each request to the next upstream."""
    config = folder / f"Caddyfile-{port}"
    config.write_text(f"""{{
        admin off
        auto_https off
        grace_period 1s
        servers {{
            protocols h1 h2
        }}
    }}
    :{port} {{
        bind {LOOPBACK}
        tls {tls.certificate} {tls.key}
        reverse_proxy {" ".join(upstreams)} {{
            lb_policy round_robin
        }}
    }}""")
    command = [await find(CADDY), "run", f"--config={config}", "--adapter=caddyfile"]
    env = {"HOME": str(folder), "PATH": os.defpath}
    caddy = Process("caddy", command, folder / f"caddy-{port}.log", env)
    await caddy.start(lambda: answers(f"https://{LOOPBACK}:{port}{probe}", tls.certificate))
    try:
        yield
    finally:
        await caddy.stop()


@asynccontextmanager
async def deployed(postgres, api_server, folder, tls, port, **settings):
    """Two replicas, with March closed. The group `oidc:vision` may read the tenant `vision`."""
    url = f"https://{LOOPBACK}:{port}"
    settings = {
        "console_url": url,
        "oidc_ca_file": tls.certificate,
        "oidc_username_claim": "email",
        "oidc_groups_claim": "groups",
        "oidc_groups_prefix": "oidc:",
        "log_level": "DEBUG",
        **settings,
    }
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        ledger, first = await enter(served_ledger(postgres, api_server, folder, **settings))
        second = Service(api_server, folder, roles=["api"])
        second.env = first.env | {"QUEUELEDGER_PORT": str(second.port)}
        await enter(second)
        await ledger.tell(await _tenants(await enter(Cluster.connect(api_server.kubeconfig))))
        closed = await first.request("POST", "/api/v1/closes?month=2026-03")
        assert closed.is_success, closed.text
        await enter(https_proxy(folder, tls, port, [first.url, second.url], "/healthz"))
        yield SimpleNamespace(url=url, ledger=ledger, replicas=[first, second])


async def _tenants(cluster):
    story = Story()
    card(story, "standard", rate(per_hour="1"))
    for tenant in ("vision", "speech"):
        name = unique(tenant)
        await create_namespace(cluster, name, tenant)
        uid = (await cluster.get(NAMESPACES, name))["metadata"]["uid"]
        story.namespace(at(0), name, tenant, uid=uid)
        story.ran(at(6), at(9), name, "pod")
        metadata = {"namespace": name, "name": "usage"}
        rule = {"apiGroups": ["queueledger.io"], "resources": ["namespaceusages"], "verbs": ["get"]}
        await cluster.create(ROLES, {"metadata": metadata, "rules": [rule]})
        binding = {
            "metadata": metadata,
            "roleRef": {"kind": "Role", "name": "usage"},
            "subjects": [{"kind": "Group", "name": f"oidc:{tenant}"}],
        }
        await cluster.create(ROLE_BINDINGS, binding)
    story.heartbeat(at(2000))
    return story
