rule_files: [../../docker/alerts.yaml]
tests:
  - name: an idle job is quiet
    interval: 1m
    input_series:
      - { series: 'icefeed_stuck{name="a"}', values: 0x120 }
      - { series: 'icefeed_last_success_timestamp_seconds{name="a"}', values: 0+60x120 }
      - { series: 'icefeed_backlog_files{name="a"}', values: 0x120 }
      - { series: 'icefeed_retries_total{name="a", kind="s3"}', values: 0x100 1x20 }
      - { series: 'icefeed_files_total{name="a", outcome="failed"}', values: 0x120 }
      - { series: 'icefeed_rows_total{name="a", outcome="rejected"}', values: 0x120 }
      - { series: 'icefeed_newest_event_timestamp_seconds{name="a"}', values: 0x120 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 2h, exp_samples: [] }
  - name: each alert fires for its own trouble
    interval: 1m
    input_series:
      - { series: 'icefeed_stuck{name="down"}', values: 0x10 }
      - { series: 'icefeed_stuck{name="stuck"}', values: 0x100 1 0x20 }
      - { series: 'icefeed_feed_failing{name="failing"}', values: 0x100 1x20 }
      - { series: 'icefeed_feed_failing{name="restarted"}', values: 0x118 1 1 }
      - { series: 'icefeed_last_success_timestamp_seconds{name="late"}', values: 60x120 }
      - { series: 'icefeed_backlog_files{name="behind"}', values: 0+100x120 }
      - { series: 'icefeed_backlog_files{name="catching up"}', values: 90000-100x120 }
      - { series: 'icefeed_retries_total{name="faulty", kind="s3"}', values: 0+2x120 }
      - { series: 'icefeed_files_total{name="broken", outcome="failed"}', values: 0x100 1x20 }
      - { series: 'icefeed_unresolved_files{name="stale"}', values: 0x30 1x90 }
      - { series: 'icefeed_unresolved_files{name="mended"}', values: 1x100 0x20 }
      - { series: 'icefeed_rows_total{name="dirty", outcome="rejected"}', values: 0+5x120 }
      - { series: 'icefeed_rows_total{name="dirty", outcome="loaded"}', values: 0+100x120 }
      - { series: 'icefeed_newest_event_timestamp_seconds{name="starved"}', values: -90000x120 }
      - { series: 'icefeed_expectation_unmet{name="overdue", expectation="file_every"}', values: 1x120 }
      - { series: 'icefeed_expectation_unmet{name="short", expectation="min_rows"}', values: 1x120 }
      - { series: 'icefeed_expectation_unmet{name="was short", expectation="min_rows"}', values: 0x120 }
      - { series: 'icefeed_errors_total{name="was short", kind="min_rows"}', values: 0x100 1x20 }
      - { series: 'icefeed_oldest_waiting_timestamp_seconds{name="waiting"}', values: 60x120 }
      - { series: 'icefeed_oldest_waiting_timestamp_seconds{name="busy"}', values: 0+60x120 }
      - { series: 'icefeed_changed_fields{name="drifted", kind="new"}', values: 0x100 1x20 }
      - { series: 'icefeed_changed_fields{name="sparse", kind="missing"}', values: 2x10 0x90 1x20 }
    promql_expr_test:
      - expr: 'sum by (alertname, name) (ALERTS{alertstate="firing"})'
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="IcefeedDown", name="down"}', value: 1 }
          - { labels: '{alertname="IcefeedStuck", name="stuck"}', value: 1 }
          - { labels: '{alertname="IcefeedFeedFailing", name="failing"}', value: 1 }
          - { labels: '{alertname="IcefeedNoSuccess", name="late"}', value: 1 }
          - { labels: '{alertname="IcefeedBacklogGrowing", name="behind"}', value: 1 }
          - { labels: '{alertname="IcefeedRetrying", name="faulty"}', value: 1 }
          - { labels: '{alertname="IcefeedFilesFailed", name="broken"}', value: 1 }
          - { labels: '{alertname="IcefeedFilesUnresolved", name="stale"}', value: 1 }
          - { labels: '{alertname="IcefeedManyRejects", name="dirty"}', value: 1 }
          - { labels: '{alertname="IcefeedNoNewFiles", name="starved"}', value: 1 }
          - { labels: '{alertname="IcefeedFileOverdue", name="overdue"}', value: 1 }
          - { labels: '{alertname="IcefeedTooFewRows", name="short"}', value: 1 }
          - { labels: '{alertname="IcefeedTooFewRows", name="was short"}', value: 1 }
          - { labels: '{alertname="IcefeedFileWaiting", name="waiting"}', value: 1 }
          - { labels: '{alertname="IcefeedFieldsChanged", name="drifted"}', value: 1 }
