# The ClusterRoles that each of the service's roles needs. The chart binds them; `doctor` checks them.
collector: [queueledger-collector]
projector: []
reconciler: [queueledger-queue-reader, queueledger-queue-writer, queueledger-numbers]
admission: [queueledger-queue-reader, queueledger-deletion-marker]
api: [queueledger-api]
