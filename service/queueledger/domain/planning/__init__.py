"""The reasoning of `queueledger plan`, and of `doctor` about queues."""
