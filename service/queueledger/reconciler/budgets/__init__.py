"""Each Budget's spend, forecast and alerts, from the ledger into its status."""

from queueledger.reconciler.budgets.controller import run_budgets

__all__ = ["run_budgets"]
