# Accounting for the cluster of your kubeconfig, with the API on http://127.0.0.1:8470.
#
#   kubectl config view --minify --flatten > ~/.kube/queueledger
#   HOST_UID=$(id -u) KUBECONFIG=~/.kube/queueledger docker compose up --build
name: queueledger

services:
  queueledger:
    build: {context: ., dockerfile: deploy/Dockerfile}
    image: queueledger:0.7.0
    # The API server cannot call webhooks here, so NamespaceQueues need the chart.
    command: [run, --role=collector, --role=projector, --role=reconciler, --role=api]
    # A local cluster's API server listens on the host's loopback.
    network_mode: host
    # Whoever can read the kubeconfig.
    user: ${HOST_UID:-1000}
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    environment:
      KUBECONFIG: /etc/queueledger/kubeconfig
      QUEUELEDGER_CLUSTER_NAME: ${QUEUELEDGER_CLUSTER_NAME:-default}
      QUEUELEDGER_TIMEZONE: ${QUEUELEDGER_TIMEZONE:-UTC}
      QUEUELEDGER_DATABASE_URL: postgresql:///queueledger?user=queueledger&host=/var/run/postgresql
      QUEUELEDGER_KAFKA_BOOTSTRAP: 127.0.0.1:9092
      OTEL_EXPORTER_OTLP_ENDPOINT: http://127.0.0.1:4318
    volumes:
      - type: bind
        source: ${KUBECONFIG:-~/.kube/config}
        target: /etc/queueledger/kubeconfig
        read_only: true
        bind: {create_host_path: false}
      - postgres-socket:/var/run/postgresql
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}
      otel-collector: {condition: service_started}
    restart: unless-stopped
    stop_grace_period: 30s

  postgres:
    image: postgres:17
    # It has no network, only a socket that it shares with the service, so it needs no password.
    network_mode: none
    shm_size: 1gb
    environment:
      POSTGRES_USER: queueledger
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=queueledger]
      interval: 2s
      retries: 60
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.3.2
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server=127.0.0.1:9092, --list]
      interval: 10s
      timeout: 30s
      retries: 12
    restart: unless-stopped

  otel-collector:
    image: otel/opentelemetry-collector:0.135.0
    command: [--config=/etc/otel-collector.yaml]
    ports: ["127.0.0.1:4318:4318"]
    volumes:
      - ./deploy/otel-collector.yaml:/etc/otel-collector.yaml:ro
    restart: unless-stopped

volumes:
  kafka:
  postgres:
  postgres-socket:
