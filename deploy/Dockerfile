# From the repository's root: docker build -f deploy/Dockerfile -t queueledger:0.3.0 .
FROM python:3.15-slim-trixie AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/queueledger \
    && /opt/queueledger/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.15-slim-trixie
# PostgreSQL for the private database, because a pod cannot download it. Existing volumes depend
# on this major version. The package's default cluster and certificate are left out.
RUN apt-get update \
    && apt-get install -y --no-install-recommends postgresql-common tini \
    && echo 'create_main_cluster = false' >> /etc/postgresql-common/createcluster.conf \
    && apt-get install -y --no-install-recommends postgresql-17 \
    && rm -rf /var/lib/apt/lists/* /etc/ssl/private/ssl-cert-snakeoil.key \
    && groupadd --gid 10001 queueledger \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home queueledger \
    && install -d -o 10001 -g 10001 /var/lib/queueledger
COPY --from=build /opt/queueledger /opt/queueledger
ENV PATH=/opt/queueledger/bin:/usr/lib/postgresql/17/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    QUEUELEDGER_DATA_DIR=/var/lib/queueledger
USER 10001:10001
# It writes only to /var/lib/queueledger, /tmp and /dev/shm.
VOLUME /var/lib/queueledger
# tini reaps the database's processes should its server crash.
ENTRYPOINT ["tini", "--", "queueledger"]
CMD ["run"]
