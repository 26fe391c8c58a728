#!/bin/sh
# A preStop hook. Kubernetes signals only the JVM, which would not wait for the batch in hand.
pid=$(cat "$ICEFEED_PID_FILE" 2>/dev/null) || exit 0
kill -TERM "$pid" 2>/dev/null || exit 0
while kill -0 "$pid" 2>/dev/null; do
  sleep 0.2
done
