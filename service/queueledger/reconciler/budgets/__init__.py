"""Each Budget's spend, forecast and alerts, from the ledger into its status."""

from queueledger.reconciler.budgets.writing import run_budgets

__all__ = ["run_budgets"]
