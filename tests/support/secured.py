"""Kafka and PostgreSQL as production has them, and a receiver of OTLP."""

import asyncio
import hashlib
import os
import pwd
import struct
from contextlib import asynccontextmanager

import asyncpg
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from queueledger.embedded.postgres import Postgres
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.sandbox.kafka import Kafka


class SecuredKafka(Kafka):
    """`secured` takes only SCRAM over mutual TLS."""

    user, password = "ledger", "kafka-pass-7c1f0d2e9a"

    def __init__(self, directory):
        super().__init__(directory)
        files = loopback_certificate(directory, "broker")
        self.authority = files.certificate
        self.secured = f"{LOOPBACK}:{free_port()}"
        key = serialization.load_pem_private_key(files.key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        (directory / "broker.pem").write_bytes(key + files.certificate.read_bytes())
        for name in ("listeners", "advertised.listeners"):
            self._properties[name] += f",SASL_SSL://{self.secured}"
        self._properties["listener.security.protocol.map"] += ",SASL_SSL:SASL_SSL"
        self.client = loopback_certificate(directory, "client")
        listener = "listener.name.sasl_ssl"
        self._properties |= {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(directory / "broker.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(self.client.certificate),
            f"{listener}.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            f"{listener}.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
        }

    async def secure(self):
        """Add the user with AlterUserScramCredentials, which aiokafka lacks."""

        def compact(value):
            return bytes([len(value) + 1]) + value

        salt, rounds = os.urandom(16), 4096
        salted = hashlib.pbkdf2_hmac("sha512", self.password.encode(), salt, rounds)
        user = compact(self.user.encode()) + struct.pack(">bi", 2, rounds)
        header = struct.pack(">hhihb", 51, 0, 1, -1, 0)
        request = header + b"\1\2" + user + compact(salt) + compact(salted) + b"\0\0"
        reader, writer = await asyncio.open_connection(LOOPBACK, self.port)
        writer.write(struct.pack(">i", len(request)) + request)
        answer = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
        writer.close()
        assert self.user.encode() + b"\0\0" in answer


class SecuredPostgres(Postgres):
    """It takes only TLS."""

    async def secure(self):
        data = self.directory / "data"
        files = loopback_certificate(data, "server")
        self.authority = files.certificate
        owner = pwd.getpwuid(data.stat().st_uid)
        for path in (files.certificate, files.key):
            os.chown(path, owner.pw_uid, owner.pw_gid)
        self._settings["ssl"] = "on"
        (data / "pg_hba.conf").write_text(f"hostssl all all {LOOPBACK}/32 scram-sha-256\n")
        await self.stop()
        await self.start()

    async def _ready(self):
        if "ssl" not in self._settings:
            return await super()._ready()
        try:
            await (await asyncpg.connect(self.url, ssl="require")).close()
        except OSError, asyncpg.PostgresError:
            return False
        return True


class Receiver:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.spans = []
        """Each with the roles of the process that sent it."""
        self.metrics = set()

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_post("/v1/traces", self._traces)
        app.router.add_post("/v1/metrics", self._metrics)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, self.port).start()
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _traces(self, request):
        for sent in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            roles = attribute(sent.resource, "queueledger.roles")
            self.spans += [(roles, span) for scope in sent.scope_spans for span in scope.spans]
        return web.Response()

    async def _metrics(self, request):
        for sent in ExportMetricsServiceRequest.FromString(await request.read()).resource_metrics:
            self.metrics |= {each.name for scope in sent.scope_metrics for each in scope.metrics}
        return web.Response()


def attribute(holder, key):
    return next((each.value.string_value for each in holder.attributes if each.key == key), None)
