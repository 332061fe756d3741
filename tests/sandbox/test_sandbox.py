import pytest

from queueledger.embedded.errors import ServerError
from queueledger.sandbox.sandbox import Sandbox


@pytest.fixture(autouse=True)
def without_volcano(monkeypatch):
    monkeypatch.delenv("VOLCANO_BIN_DIR", raising=False)


async def test_one_failed_server_stops_the_others(tmp_path):
    (tmp_path / "etcd").mkdir()
    (tmp_path / "etcd" / "data").write_text("not a folder")
    sandbox = Sandbox(tmp_path, durable=False)
    with pytest.raises(ServerError, match=r"(?s)etcd exited.*not a directory"):
        await sandbox.start()
    assert not any(server.running for server in sandbox.servers)
