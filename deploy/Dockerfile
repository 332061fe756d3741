# From the repository's root: docker build -f deploy/Dockerfile -t queueledger:0.7.0 .
FROM python:3.15-slim-trixie AS dependencies
# PostgreSQL for the private database, because a pod cannot download it. Existing volumes depend
# on this major version. The package's default cluster and certificate are left out.
# The base has no bytecode, and on a read-only root each process would compile the standard library.
RUN apt-get update \
    && apt-get install -y --no-install-recommends postgresql-common tini \
    && echo 'create_main_cluster = false' >> /etc/postgresql-common/createcluster.conf \
    && apt-get install -y --no-install-recommends postgresql-17 \
    && rm -rf /var/lib/apt/lists/* /etc/ssl/private/ssl-cert-snakeoil.key \
    && groupadd --gid 10001 queueledger \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home queueledger \
    && install -d -o 10001 -g 10001 /var/lib/queueledger \
    && python -m compileall -q -x site-packages \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

ENV PATH=/opt/queueledger/bin:/usr/lib/postgresql/17/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    QUEUELEDGER_DATA_DIR=/var/lib/queueledger
# It writes only to /var/lib/queueledger, /tmp and /dev/shm.
VOLUME /var/lib/queueledger
# tini reaps the database's processes should its server crash.
ENTRYPOINT ["tini", "--", "queueledger"]
CMD ["run"]

# The dependencies have their own layer, which a change of the source leaves alone. py-rattler only
# downloads servers, for the sandbox and for machines without PostgreSQL.
COPY pyproject.toml constraints.txt /source/
RUN cd /source \
    && python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        < pyproject.toml > requirements.txt \
    && sed -i '/^py-rattler/d' requirements.txt \
    && python -m venv --without-pip /opt/queueledger \
    && /usr/local/bin/python -m pip --python /opt/queueledger install --no-cache-dir \
        -c constraints.txt -r requirements.txt

FROM dependencies
# .dockerignore leaves out the sandbox and the demo.
COPY . /source
RUN /usr/local/bin/python -m pip --python /opt/queueledger install --no-cache-dir --no-deps /source \
    && rm -r /source
USER 10001:10001
