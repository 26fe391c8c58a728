#!/usr/bin/env bash
# What `make demo` runs. It works on a copy of conf/, so every run starts afresh.
set -euo pipefail

samples=$(cd "$(dirname "$0")" && pwd)
folder=${1:-build}/demo
rm -rf "$folder/conf" "$folder/warehouse"
mkdir -p "$folder"
cp -R "$samples" "$folder/conf"
cd "$folder"

say() { printf '\n== %s\n' "$*"; }

say "Load two CSV files"
icefeed run conf/orders.conf --once
icefeed sql conf/orders.conf "SELECT * FROM orders ORDER BY order_id"

say "Load nested JSON"
icefeed run conf/events.conf --once
icefeed sql conf/events.conf "SELECT * FROM events ORDER BY event_id"

say "Drop in one more CSV file, which has a bad row. Only that file loads."
cp conf/data/later/2026-01-07.csv conf/data/orders/
icefeed run conf/orders.conf --once || [ $? -eq 3 ] # 3: done, but a row was set aside
icefeed sql conf/orders.conf "
  SELECT f.batch, substring_index(f.path, '/', -1) AS file, f.outcome, f.rows_loaded,
         r.line AS rejected_line, r.field, r.reason
  FROM orders_files f LEFT JOIN orders_rejects r USING (path, batch) ORDER BY file"

say "The tables are in $folder/warehouse"
