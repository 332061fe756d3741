"""The log: its contract, and the Kafka adapter."""
