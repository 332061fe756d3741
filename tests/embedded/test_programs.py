import asyncio
import os
from dataclasses import replace

import pytest

from queueledger.embedded.errors import ServerError
from queueledger.embedded.programs import Program, cached, find

WIDGET = Program("widget", "widget-package", "2.5", at_least=(2, 1), below=(3,))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUEUELEDGER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def script(folder, body):
    folder.mkdir(parents=True)
    path = folder / "widget"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    "unusable", ["echo widget 2.0", "echo widget 3.0", "echo widget 2.5; exit 1", "echo hello"]
)
async def test_path_is_searched_past_an_unusable_copy(tmp_path, monkeypatch, cache, unusable):
    first = script(tmp_path / "first", unusable)
    second = script(tmp_path / "second", "echo widget v2.10.1")
    monkeypatch.setenv("PATH", f"{first.parent}{os.pathsep}{second.parent}")
    assert await find(WIDGET) == second
    assert not cache.exists()


async def test_a_wrapper_gives_way_to_the_cache(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("PATH", str(script(tmp_path / "wrapper", "echo widget 2.5").parent))
    installed = script(cache / "widget-package-2.5" / "bin", "echo widget 2.5")
    assert await find(replace(WIDGET, beside=("widget-init",))) == installed


async def test_concurrent_callers_install_once(capsys):
    drafts = []

    async def fill(draft, final):
        drafts.append(draft)
        await asyncio.sleep(0.1)
        assert not final.exists()
        (draft / "file").write_text("whole")

    folders = await asyncio.gather(*(cached("thing", fill) for _ in range(3)))
    assert len(drafts) == 1
    assert [(folder / "file").read_text() for folder in folders] == ["whole"] * 3
    assert "Installing thing" in capsys.readouterr().err


async def test_an_interrupted_install_leaves_nothing_to_the_next():
    async def fail(draft, _final):
        (draft / "half").touch()
        raise ServerError("the network went away")

    async def fill(draft, _final):
        (draft / "whole").touch()

    with pytest.raises(ServerError):
        await cached("thing", fail)
    assert [path.name for path in (await cached("thing", fill)).iterdir()] == ["whole"]


async def test_an_unusable_cache_folder_names_the_setting(cache):
    cache.write_text("a file")
    with pytest.raises(ServerError, match="QUEUELEDGER_CACHE_DIR"):
        await cached("thing", None)
