"""Installing and uninstalling queueledger's cluster objects."""
