# A cluster that only feeds the ledger of another. The topic and partitions must be the same.
clusterName: research
collectorOnly: true

kafka:
  bootstrap: kafka-0.example.com:9093,kafka-1.example.com:9093,kafka-2.example.com:9093
  username: queueledger-research
  passwordSecret: queueledger-kafka
  caSecret: queueledger-kafka-ca
