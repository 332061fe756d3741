# A cluster that only reports to another cluster's ledger. Use the same topic and partition count.
clusterName: research
collectorOnly: true

kafka:
  bootstrap: kafka-0.example.com:9093,kafka-1.example.com:9093,kafka-2.example.com:9093
  username: queueledger-research
  passwordSecret: queueledger-kafka
  caSecret: queueledger-kafka-ca
