"""What queueledger puts into a cluster, and how it is taken out again."""
