"""A cluster for each module, since these tests leave prices and webhooks on it."""

import pytest


@pytest.fixture(scope="module")
def cluster(admin):
    return admin
