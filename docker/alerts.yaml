# Prometheus rules. The runbook in docs/monitoring.md says what to do about each.
groups:
  - name: icefeed
    rules:
      - alert: IcefeedDown
        # A job that was removed on purpose stops alerting after a day.
        expr: group by (name) (last_over_time(icefeed_stuck[1d])) unless group by (name) (icefeed_stuck)
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.name }} is not running." }
      - alert: IcefeedStuck
        # Not `for` long, since a liveness probe soon restarts the driver.
        expr: max by (name) (max_over_time(icefeed_stuck[30m])) == 1
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.name }} has been stuck." }
      - alert: IcefeedFeedFailing
        expr: max by (name) (icefeed_feed_failing) == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.name }} is failing, while other feeds may go on." }
      - alert: IcefeedNoSuccess
        # Fires for a job that keeps restarting, too. It must be longer than processing_time.
        expr: time() - max by (name) (max_over_time(icefeed_last_success_timestamp_seconds[1d])) > 3600
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.name }} has not finished a trigger for an hour." }
      - alert: IcefeedBacklogGrowing
        expr: |
          max by (name) (icefeed_backlog_files) > 1000
          and max by (name) (icefeed_backlog_files) > max by (name) (icefeed_backlog_files offset 30m)
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "Files reach {{ $labels.name }} faster than it loads them." }
      - alert: IcefeedRetrying
        expr: sum by (name, kind) (increase(icefeed_retries_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.name }} keeps meeting faults of {{ $labels.kind }}." }
      - alert: IcefeedFilesFailed
        expr: sum by (name) (increase(icefeed_files_total{outcome="failed"}[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.name }} could not load a file." }
      - alert: IcefeedFilesUnresolved
        # It lasts until someone deals with them, unlike the one above.
        expr: max by (name) (icefeed_unresolved_files) > 0
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.name }} has files that have not loaded." }
      - alert: IcefeedManyRejects
        expr: |
          sum by (name) (increase(icefeed_rows_total{outcome="rejected"}[1h]))
          > 0.01 * sum by (name) (increase(icefeed_rows_total[1h]))
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.name }} rejects more than 1% of its rows." }
      - alert: IcefeedNoNewFiles
        expr: time() - max by (name) (max_over_time(icefeed_newest_event_timestamp_seconds[7d])) > 26 * 3600
        labels: { severity: warning }
        annotations: { summary: "The newest file of {{ $labels.name }} is over a day old." }
      - alert: IcefeedFileOverdue
        expr: max by (name) (icefeed_expectation_unmet{expectation="file_every"}) == 1
        labels: { severity: warning }
        annotations: { summary: "No file has reached {{ $labels.name }} within expect.file_every." }
      - alert: IcefeedTooFewRows
        # The counter tells of a short file that the next batch has hidden from the gauge.
        expr: |
          max by (name) (icefeed_expectation_unmet{expectation="min_rows"}) == 1
          or sum by (name) (increase(icefeed_errors_total{kind="min_rows"}[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "A file of {{ $labels.name }} had fewer rows than expect.min_rows." }
      - alert: IcefeedFileWaiting
        expr: time() - min by (name) (icefeed_oldest_waiting_timestamp_seconds) > 3600
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "A file has waited for {{ $labels.name }} for over an hour." }
      - alert: IcefeedFieldsChanged
        # Against the past week, since some fields always come and go.
        expr: |
          max by (name, kind) (max_over_time(icefeed_changed_fields[1h]))
          > max by (name, kind) (max_over_time(icefeed_changed_fields[7d] offset 1h))
        labels: { severity: warning }
        annotations: { summary: "The files of {{ $labels.name }} have more {{ $labels.kind }} fields than before." }
