"""Prices, statements, budgets and imported history."""
