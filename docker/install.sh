#!/usr/bin/env bash
# Installs icefeed beside the Spark at $SPARK_HOME: install.sh FOLDER [JARS...]
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
home=$(cd "$1" && pwd)
shift
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

# For source.file.pgp.
if ! { command -v gpg && command -v gpg-agent; } > /dev/null; then
  apt-get update -qq
  apt-get install -qq -y --no-install-recommends gpg gpg-agent
  rm -rf /var/lib/apt/lists/*
fi

python3 -m pip install --quiet --no-cache-dir --disable-pip-version-check --target "$tools" \
  "$(grep '^uv==' "$source/requirements.lock")"
export UV_CACHE_DIR="$tools/cache" UV_LINK_MODE=copy

# The Spark image's own Python is too old, so uv fetches one, to where every user can read it.
UV_PYTHON_INSTALL_DIR="$home/python" "$tools/bin/uv" venv --quiet --python 3.11 "$home/venv"
python="$home/venv/bin/python"
"$tools/bin/uv" pip install --quiet --compile-bytecode --python "$python" \
  --constraints "$source/requirements.lock" --excludes "$source/docker/provided.txt" \
  "${source}[avro,azure,gcs,openlineage,orc,sftp,xlsx,xml]"

# So that the `icefeed` command finds PySpark without spark-submit.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
ls "$SPARK_HOME"/python/lib/*.zip > "$packages/spark.pth"

ICEFEED_JARS="$home/jars" "$python" -m icefeed.job.jars "$@"
install -m 644 "$source/app/driver.py" "$home/driver.py"
install -m 755 "$source/docker/stop.sh" "$home/stop"
chmod -R a+rX "$home"
