"""RateCards and Adjustments as events, and a ledger that a running API reads."""

from contextlib import asynccontextmanager

from queueledger.domain.accounting.facts import AdjustmentFact, RateCardFact
from queueledger.domain.instants import instant_text
from tests.support.databases import create_database
from tests.support.objects import GPU
from tests.support.service import Service
from tests.support.story import Ledger, at


def rate(resource=GPU, per_hour="1", **fields):
    return {"resource": resource, "perHour": per_hour, **fields}


def card_spec(*rates, valid_from=0, currency="USD", sharing=None):
    spec = {"currency": currency, "validFrom": instant_text(valid_from), "rates": list(rates)}
    return spec | ({"sharing": sharing} if sharing else {})


def card(story, name, *rates, time=None, valid_from=0, currency="USD", sharing=None, **fields):
    spec = card_spec(*rates, valid_from=valid_from, currency=currency, sharing=sharing)
    story.see(time or at(0), "", name, RateCardFact(spec), **fields)


def adjustment(story, name, tenant, month, amount, reason="goodwill", **fields):
    spec = {"tenant": tenant, "month": month, "amount": amount, "reason": reason}
    story.see(at(0), "", name, AdjustmentFact(spec, "pat"), **fields)


@asynccontextmanager
async def served_ledger(postgres, api_server, folder, **settings):
    """The API alone, so that a test's own events and heartbeats are all there is."""
    url = postgres.url_of(await create_database(postgres))
    async with (
        Ledger.open(url) as ledger,
        Service(api_server, folder, roles=["api"], database_url=url, **settings) as service,
    ):
        yield ledger, service
