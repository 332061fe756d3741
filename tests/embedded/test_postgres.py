import asyncio
import stat
import sys

import asyncpg
import pytest

from queueledger.embedded.errors import ServerError
from queueledger.embedded.postgres import Postgres


async def value(url, query):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


OWNER = """
import asyncio, pathlib, sys
from queueledger.embedded.postgres import Postgres
async def main():
    async with Postgres(pathlib.Path(sys.argv[1])) as server:
        print(server.url, flush=True)
        await server.exited()
asyncio.run(main())
"""


async def test_data_survives_a_killed_owner_a_crash_and_a_stop(tmp_path):
    tmp_path.chmod(0o700)
    folder = tmp_path / "my données"
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, folder, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await owner.stdout.readline()).decode().strip()
        await value(url, "CREATE TABLE kept AS SELECT 'é' AS text")
    finally:
        owner.kill()
        await owner.wait()

    async with Postgres(folder) as server:
        url = server.url
        assert await value(url, "SHOW fsync") == "on"
        for end in (server.kill, server.stop):
            await end()
            assert not server.running
            await server.start()
            assert await value(url, "SELECT text FROM kept") == "é"
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


async def test_a_folder_has_one_user(postgres):
    with pytest.raises(ServerError, match="in use by another queueledger"):
        await Postgres(postgres.directory).start()
    assert await value(postgres.url, "SELECT 1") == 1


async def test_the_server_is_private(postgres):
    with pytest.raises(asyncpg.InvalidPasswordError):
        await value(f"postgresql://queueledger:wrong@127.0.0.1:{postgres.port}/postgres", "")
    assert await value(postgres.url, "SHOW listen_addresses") == "127.0.0.1"
    assert await value(postgres.url, "SHOW unix_socket_directories") == ""
    assert [path for path in postgres.directory.iterdir() if path.stat().st_mode & 0o077] == []


async def test_text_is_utf8_in_byte_order(database_url):
    assert await value(database_url, "SHOW server_encoding") == "UTF8"
    assert await value(database_url, "SELECT 'Z' < 'a'")
    assert await value(database_url, "SHOW jit") == "off"


async def test_a_folder_keeps_the_major_version_that_made_it(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "PG_VERSION").write_text("16\n")
    asked = []

    async def find(program, *_):
        asked.append((program.version, program.at_least, program.below))
        raise ServerError("not installed")

    monkeypatch.setattr("queueledger.embedded.postgres.find", find)
    with pytest.raises(ServerError, match="not installed"):
        await Postgres(tmp_path).start()
    assert asked == [("16", (16,), (17,))]


async def test_someone_elses_data_folder_is_left_alone(tmp_path):
    (tmp_path / "data").mkdir()
    notes = tmp_path / "data" / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(ServerError, match="as PostgreSQL data"):
        await Postgres(tmp_path).start()
    assert notes.read_text() == "mine"
    assert notes.stat().st_uid == tmp_path.stat().st_uid
