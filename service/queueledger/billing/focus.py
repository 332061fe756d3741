"""Statements as a FOCUS 1.2 cost and usage dataset."""

import json
from collections.abc import Iterator
from decimal import Context, Decimal
from fractions import Fraction

from msgspec.structs import asdict

from queueledger.billing.statements import Closing
from queueledger.domain.accounting.facts import Share, StatementFact, StatementLineFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import HOUR, instant_text
from queueledger.domain.quantities import NANO, decimal_text, parse_quantity
from queueledger.domain.share_notes import share_title, share_working
from queueledger.domain.units import Units

_UNIT_PRICES = (
    *("ListUnitPrice", "ContractedUnitPrice"),
    *("PricingCurrencyListUnitPrice", "PricingCurrencyContractedUnitPrice"),
)
_COLUMNS = (
    *("BilledCost", "EffectiveCost", "ListCost", "ContractedCost", "BillingCurrency"),
    *("BillingAccountId", "BillingAccountName", "SubAccountId", "SubAccountName", "InvoiceId"),
    *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"),
    *("ChargeCategory", "ChargeClass", "ChargeDescription", "ChargeFrequency"),
    *("ConsumedQuantity", "ConsumedUnit", "PricingQuantity", "PricingUnit", "PricingCategory"),
    *("SkuId", "SkuPriceId"),
    *("SkuMeter", "SkuPriceDetails", "CommitmentDiscountStatus", "PricingCurrency", *_UNIT_PRICES),
    "PricingCurrencyEffectiveCost",
    *("InvoiceIssuerName", "ProviderName", "PublisherName"),
    *("ServiceCategory", "ServiceSubcategory", "ServiceName"),
    *("x_Cluster", "x_Queue", "x_NodeClass", "x_Basis", "x_Resource"),
    *("x_UnitSize", "x_Author"),
)
_SHARE = {
    **{"x_SharedCost": "cost", "x_SharedName": "name", "x_SharedBy": "by", "x_Pool": "pool"},
    **{"x_Weight": "weight", "x_TotalWeight": "total_weight", "x_WeightUnit": "weight_unit"},
}
"""The fields of a `Share`, by column."""

_ISSUER = "queueledger"
_BYTES = {
    parse_quantity(f"1{suffix}"): f"{suffix}B" for suffix in ("", "M", "G", "T", "Mi", "Gi", "Ti")
}
_EXACT = Context(prec=200)


def columns(closing: Closing) -> tuple[str, ...]:
    """An older close's export must stay as it was sent."""
    if closing.close.billing_rules == 1:
        return _COLUMNS
    return (*_COLUMNS, "Tags", "x_CostCenter", *(_SHARE if closing.has_shares else ()))


def focus_rows(closing: Closing) -> Iterator[list[str]]:
    units, month, header = closing.units, closing.close.month, columns(closing)
    for statement in closing.statements:
        for line in statement.lines:
            row = _common(closing, statement, line)
            row |= _usage(line, units) if line.type == "usage" else _other(line, month)
            if line.share:
                row |= _shared(line, line.share)
            yield [row.get(column, "") for column in header]


def _common(closing: Closing, statement: StatementFact, line: StatementLineFact) -> dict[str, str]:
    close, tags = closing.close, line.tags
    issuer = close.issuer or _ISSUER
    # A line for the whole tenant can be allocated only if the tenant has one cost centre.
    if line.type != "usage" and statement.cost_center and "," not in statement.cost_center:
        tags = {close.cost_center_label: statement.cost_center}
    # With a point even in a currency without cents, or readers take the column for integers.
    amount = _decimal(Decimal(line.amount))
    return {
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ListCost", "ContractedCost"), amount),
        **dict.fromkeys(("BillingAccountId", "BillingAccountName"), statement.tenant),
        **dict.fromkeys(("InvoiceIssuerName", "ProviderName", "PublisherName"), issuer),
        **dict.fromkeys(("BillingCurrency", "PricingCurrency"), close.currency),
        "PricingCurrencyEffectiveCost": amount,
        "InvoiceId": "" if closing.is_draft else closing.reference(statement),
        "BillingPeriodStart": instant_text(close.start),
        "BillingPeriodEnd": instant_text(close.end),
        "ChargePeriodStart": instant_text(line.start),
        "ChargePeriodEnd": instant_text(line.end),
        "ServiceCategory": "Compute",
        "ServiceSubcategory": "Containers",
        "ServiceName": "Volcano queues",
        "x_Cluster": line.cluster,
        "x_Author": line.author,
        "Tags": json.dumps(tags) if tags else "",
        "x_CostCenter": line.tags.get(close.cost_center_label, "")
        if line.type == "usage"
        else statement.cost_center,
    }


def _usage(line: StatementLineFact, units: Units) -> dict[str, str]:
    """The list cost is price x quantity, as FOCUS demands. Only the billed cost is rounded."""
    size = parse_quantity(line.unit)
    hours = Decimal(decimal_text(round(Fraction(line.usage) * NANO**2 / (size * HOUR))))
    price = Decimal(line.per_hour)
    sku = "/".join(filter(None, (line.basis, line.resource, line.node_class)))
    held = "held" if line.basis == Basis.ALLOCATED else line.basis
    return {
        **dict.fromkeys(("ListCost", "ContractedCost"), _decimal(_EXACT.multiply(price, hours))),
        **dict.fromkeys(_UNIT_PRICES, _decimal(price)),
        **dict.fromkeys(("ConsumedQuantity", "PricingQuantity"), _decimal(hours)),
        **dict.fromkeys(("ConsumedUnit", "PricingUnit"), _unit(line.resource, size, units)),
        "ChargeCategory": "Usage",
        "ChargeDescription": f"{line.resource} {held} in the queue {line.queue}",
        "ChargeFrequency": "Usage-Based",
        "PricingCategory": "Standard",
        "SkuId": sku,
        "SkuMeter": line.resource,
        "SkuPriceDetails": json.dumps({"x_RateCard": line.card}),
        "SkuPriceId": f"{line.cluster}/{line.card}/{sku}/{line.per_hour}/{line.unit}",
        "SubAccountId": f"{line.cluster}/{line.namespace}",
        "SubAccountName": line.namespace,
        "x_UnitSize": decimal_text(size),
        "x_Queue": line.queue,
        "x_NodeClass": line.node_class,
        "x_Basis": line.basis,
        "x_Resource": line.resource,
    }


def _other(line: StatementLineFact, month: str) -> dict[str, str]:
    is_credit = line.type == "adjustment" and line.amount.startswith("-")
    return {
        "ChargeCategory": "Credit" if is_credit else "Adjustment",
        "ChargeClass": "" if line.month == month else "Correction",
        "ChargeDescription": f"{line.type.capitalize()} for {line.month}: {line.reason}",
        "ChargeFrequency": "One-Time",
    }


def _shared(line: StatementLineFact, share: Share) -> dict[str, str]:
    """It stays an Adjustment: FOCUS demands a SKU and a unit price of Usage and of a Purchase."""
    fields = asdict(share)
    text = f"of {share_title(fields)} for {line.month}: {share_working(fields)}"
    is_new = line.type == "shared"
    return {
        **{column: fields[name] for column, name in _SHARE.items()},
        "ChargeDescription": "; ".join(
            filter(
                None, (f"{'Share' if is_new else 'Correction of the share'} {text}", line.reason)
            )
        ),
        "ChargeFrequency": "Recurring" if is_new else "One-Time",
    }


def _unit(resource: str, size: int, units: Units) -> str:
    """FOCUS has no way to say 1024 of something an hour, so that is a block of `x_UnitSize`."""
    names = _BYTES if units.is_bytes(resource) else {NANO: "Core" if resource == "cpu" else "Unit"}
    return f"{names.get(size, 'Block')}-Hours"


def _decimal(number: Decimal) -> str:
    text = f"{number:f}"
    return text if "." in text else f"{text}.0"
