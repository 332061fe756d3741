"""Keeps each Budget's status equal to the ledger, and sends its alerts."""
