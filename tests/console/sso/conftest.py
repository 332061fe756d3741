import pytest

from queueledger.sandbox.certificates import loopback_certificate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sso")


@pytest.fixture(scope="module")
def tls(folder):
    return loopback_certificate(folder, "loopback")


@pytest.fixture
async def page(browser):
    async with await browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(30_000)
        yield await context.new_page()
