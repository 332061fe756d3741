"""No link of the demo's console ends in an error, or shows a tenant another's name."""

import pytest

from tests.console.crawl import crawl, route_of

pytestmark = pytest.mark.slow

PAGES = {"", "queues", "why", "usage", "statements", "history", "changes", "search", "jobs/*/*"}
PAGES |= {"capacity", "capacity/*"}

both_depths = pytest.mark.parametrize(
    "every_link", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["some", "all"]
)


@both_depths
async def test_an_administrators_links(page, every_link):
    texts = await crawl(page, every_link=every_link)
    assert set(map(route_of, texts)) >= PAGES
    assert any("speech" in text for text in texts.values())


@both_depths
async def test_a_tenants_links(new_page, demo, every_link):
    async with new_page(await demo.link(demo.tenant_token)) as page:
        texts = await crawl(page, every_link=every_link)
    assert set(map(route_of, texts)) >= PAGES
    assert [url for url, text in texts.items() if "speech" in text] == []
