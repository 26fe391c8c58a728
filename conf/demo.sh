#!/usr/bin/env bash
# Runs `make demo`, or `make demo-spark` if the second argument is `spark`. The script works on a
# copy of conf/, so every run starts afresh.
set -euo pipefail

samples=$(cd "$(dirname "$0")" && pwd)
folder=${1:-build}/demo
rm -rf "$folder/conf" "$folder/warehouse"
mkdir -p "$folder"
cp -Rp "$samples" "$folder/conf"
cd "$folder"

say() { printf '\n== %s\n' "$*"; }

load() { icefeed run "$1" --once; }
if [ "${2:-}" = spark ]; then
  load() {
    SPARK_LOCAL_IP=127.0.0.1 spark-submit --master 'local[*]' --conf spark.ui.enabled=false \
      --conf spark.log.level=ERROR "$samples/../app/driver.py" "$1" --once
  }
fi

say "Load two CSV files"
load conf/orders.conf
icefeed show conf/orders.conf

say "Load nested JSON"
load conf/events.conf
icefeed show conf/events.conf

say "Drop in one more CSV file, which has a bad row. Only that file loads."
cp conf/data/later/2026-01-07.csv conf/data/orders/
load conf/orders.conf || [ $? -eq 3 ] # 3: done, but a row was set aside
icefeed explain conf/orders.conf 2026-01-07.csv

say "The tables are in $folder/warehouse"
