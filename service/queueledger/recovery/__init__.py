"""Rebuilding the ledger from its log, and restoring the Kafka topic from the database."""
