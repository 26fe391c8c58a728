# From the repository's root: docker build -f docker/Dockerfile -t icefeed .
ARG SPARK_IMAGE=apache/spark:4.1.4-scala2.13-java17-python3-ubuntu
FROM ${SPARK_IMAGE}

# Any of: iceberg iceberg-aws iceberg-gcp sqlite delta hadoop-aws. Empty means all.
ARG JARS=""

USER root
COPY pyproject.toml README.md requirements.lock /src/
COPY app /src/app
COPY docker /src/docker
RUN bash /src/docker/install.sh /app ${JARS}

ENV PATH=/app/venv/bin:${PATH}
ENV PYSPARK_PYTHON=/app/venv/bin/python
ENV ICEFEED_JARS=/app/jars
ENV ICEFEED_JARS_ON_EXECUTORS=true
ENV XDG_CACHE_HOME=/tmp/cache
ENV ICEFEED_PID_FILE=/tmp/icefeed.pid

# The base image's `spark`. Kubernetes can only hold a number against runAsNonRoot.
USER 185
