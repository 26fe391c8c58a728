# The local engine, without Spark or Java.
# From the repository's root: docker build -f docker/local/Dockerfile -t icefeed-local .
FROM python:3.11-slim

# The others are azure, gcs, openlineage and sftp.
ARG EXTRAS=avro,orc,xlsx,xml

# For source.file.pgp.
RUN command -v gpg-agent || { apt-get update -qq \
  && apt-get install -qq -y --no-install-recommends gpg gpg-agent \
  && rm -rf /var/lib/apt/lists/*; }

COPY pyproject.toml README.md requirements.lock /src/
COPY app /src/app
RUN python3 -m pip install --quiet --no-cache-dir --target /src/tools "$(grep '^uv==' /src/requirements.lock)" \
  && python3 -m venv /app/venv \
  && printf 'pyspark\npandas\n' | /src/tools/bin/uv pip install --quiet --no-cache --compile-bytecode \
    --python /app/venv/bin/python --constraints /src/requirements.lock --excludes - "/src[${EXTRAS}]" \
  && rm -rf /src

ENV PATH=/app/venv/bin:${PATH}
ENV XDG_CACHE_HOME=/tmp/cache

# Kubernetes can only hold a number against runAsNonRoot.
USER 10001:10001
# With no shell in between, icefeed gets SIGTERM itself.
ENTRYPOINT ["icefeed"]
CMD ["run"]
