# helm install queueledger deploy/helm/queueledger -n queueledger-system -f this-file
clusterName: production
timezone: America/New_York

database:
  # url: postgresql://queueledger:PASSWORD@postgres.example.com/queueledger?sslmode=verify-full&sslrootcert=/etc/queueledger/database/ca.crt
  secret: queueledger-database
  tlsSecret: queueledger-database-ca

kafka:
  bootstrap: kafka-0.example.com:9093,kafka-1.example.com:9093,kafka-2.example.com:9093
  username: queueledger
  passwordSecret: queueledger-kafka
  caSecret: queueledger-kafka-ca

tls:
  certManager: true
  apiHosts: [queueledger.example.com]

monitoring:
  otlpEndpoint: http://otel-collector.monitoring:4318
  prometheusOperator: true
  dashboard: true
