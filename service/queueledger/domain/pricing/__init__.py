"""Rates, money and budgets."""
