"""Apache Kafka as one KRaft node."""

import base64
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from queueledger.embedded.process import LOOPBACK, Process, Server, free_port, is_listening
from queueledger.embedded.programs import cached, find
from queueledger.sandbox.programs import JAVA, MAVEN

KAFKA_VERSION = "4.3.2"

_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>io.queueledger</groupId><artifactId>sandbox-kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"

# Tune the JVM for fast startup and low memory, rather than for throughput.
_JVM_OPTIONS = (
    "-Xms128m",
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
)
_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT",
    # The defaults of the internal topics need three nodes.
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    # After a crash, the broker cannot register again until its previous session expires.
    "broker.heartbeat.interval.ms": "500",
    "broker.session.timeout.ms": "4000",
    "log.cleaner.dedupe.buffer.size": str(8 * 2**20),
    "num.network.threads": "2",
    "num.io.threads": "4",
}


class Kafka(Server):
    """One broker with its data in `directory`. `properties` add to or replace the broker's."""

    def __init__(self, directory: Path, *, properties: Mapping[str, str] | None = None) -> None:
        self.directory = directory.absolute()
        self.port = free_port()
        self.bootstrap = f"{LOOPBACK}:{self.port}"
        controller = f"{LOOPBACK}:{free_port()}"
        self._properties = {
            **_PROPERTIES,
            "listeners": f"PLAINTEXT://{self.bootstrap},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.bootstrap}",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": str(self.directory / "data"),
            **(properties or {}),
        }

    async def _start(self) -> None:
        jars = await cached(f"kafka-{KAFKA_VERSION}", _download)
        java = [await find(JAVA), *_JVM_OPTIONS, "-cp", jars / "libs" / "*"]
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        config, log = self.directory / "server.properties", self.directory / "kafka.log"
        config.write_text("".join(f"{k}={_escape(v)}\n" for k, v in self._properties.items()))
        if not (self.directory / "data" / "meta.properties").exists():
            cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
            command = [*map(str, java), *tool, f"--config={config}"]
            await Process("Kafka's storage tool", command, log).run()
        await self._launch(Process("Kafka", [*map(str, java), "kafka.Kafka", config], log))

    async def _ready(self) -> bool:
        if not await is_listening(self.port):
            return False
        admin = AIOKafkaAdminClient(bootstrap_servers=self.bootstrap, request_timeout_ms=30_000)
        try:
            await admin.start()
            return bool((await admin.describe_cluster())["brokers"])
        except KafkaError, OSError:
            return False
        finally:
            await admin.close()


def _escape(value: str) -> str:
    """Escape a value for a Java properties file, which is Latin-1 with UTF-16 escapes."""
    return "".join(
        character
        if " " <= character <= "~" and character != "\\"
        else "\\u" + character.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
        for character in value
    )


async def _download(draft: Path, _final: Path) -> None:
    maven = await find(MAVEN)
    environment = dict(os.environ)
    if shutil.which("java", path=maven.parent):  # Maven from conda-forge brings its own Java.
        environment["PATH"] = os.pathsep.join([str(maven.parent), *os.get_exec_path()])
    pom = draft / "pom.xml"
    pom.write_text(_POM)
    command: list[str | Path] = [maven, "--batch-mode", "--strict-checksums", "--file", pom]
    command += [_COPY_JARS, "-DincludeScope=runtime", f"-DoutputDirectory={draft / 'libs'}"]
    name = "The download of Kafka from Maven Central"
    await Process(name, command, draft / "maven.log", environment, umask=0o022).run()
