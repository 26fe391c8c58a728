#!/usr/bin/env bash
# Runs `make demo-sqs`. A moto server on loopback stands in for AWS.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
folder=${1:-build}/demo-sqs
rm -rf "$folder/warehouse"
mkdir -p "$folder"
cp "$here/orders.conf" "$folder/"
cd "$folder"

port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
python -m moto.server -H 127.0.0.1 -p "$port" >moto.log 2>&1 &
moto=$!
trap 'kill $moto' EXIT

unset "${!AWS_@}"
export AWS_ACCESS_KEY_ID=demo AWS_SECRET_ACCESS_KEY=demo AWS_DEFAULT_REGION=us-east-1 \
  AWS_ENDPOINT_URL=http://127.0.0.1:$port AWS_EC2_METADATA_DISABLED=true \
  AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null

say() { printf '\n== %s\n' "$*"; }
boto() { python -c "import boto3, sys; s3, sqs = map(boto3.client, ('s3', 'sqs')); $1" "${@:2}"; }
upload() { boto 's3.upload_file(sys.argv[1], "landing", "orders/" + sys.argv[2])' "$here/../data/$1" "${1##*/}"; }

until (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
  kill -0 $moto 2>/dev/null || { cat moto.log; exit 1; }
  sleep 0.2
done

say "A bucket that already has a file"
boto 's3.create_bucket(Bucket="landing")'
upload orders/2026-01-05.csv

say "Create the queue and the rule, and add the printed lines to the config"
icefeed aws setup orders.conf | tee queue.conf
cat queue.conf >>orders.conf
icefeed aws policy orders.conf
icefeed check orders.conf --connect

say "Two more files land, one of them twice. A stray message arrives too."
upload orders/2026-01-06.csv
upload orders/2026-01-06.csv
upload later/2026-01-07.csv
boto 'sqs.send_message(QueueUrl=sqs.list_queues()["QueueUrls"][0], MessageBody="hello")'

say "The queue brings the new files, and the backfill the old one"
icefeed run orders.conf --once || [ $? -eq 3 ] # 3: done, but something was set aside
icefeed status orders.conf

say "Remove what setup made"
icefeed aws teardown orders.conf
