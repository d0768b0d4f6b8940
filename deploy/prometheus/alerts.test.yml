# promtool test rules deploy/prometheus/alerts.test.yml
# Each check lists all that fire at that time, so it also shows that the others are quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one replica of two is down
    interval: 1m
    input_series:
      - { series: 'up{job="tacho", instance="a"}', values: 1x20 }
      - { series: 'up{job="tacho", instance="b"}', values: 0x20 }
      - { series: 'up{job="other", instance="c"}', values: 0x20 }
    promql_expr_test:
      - expr: &firing 'count without (alertstate) (ALERTS{alertstate="firing"})'
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="TachoReplicaDown", severity="warning", job="tacho", instance="b"}', value: 1 }

  - name: all replicas are down
    interval: 1m
    input_series:
      - { series: 'up{job="tacho", instance="a"}', values: 0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="TachoDown", severity="critical"}', value: 1 }

  - name: there is no replica to scrape
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="TachoDown", severity="critical", job="tacho"}', value: 1 }

  - name: a disk fills
    interval: 1m
    input_series:
      - &up { series: 'up{job="tacho"}', values: 1x80 }
      - { series: 'tacho_ledger_available{instance="a"}', values: 1x5 0x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 6m, exp_samples: [] }
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="TachoLedgerUnavailable", severity="critical", instance="a"}', value: 1 }

  - name: overload that lasts, but not a burst or a tenant at its rate
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_refusals_total{instance="a", code="overloaded"}', values: 0+10x20 }
      - { series: 'tacho_refusals_total{instance="b", code="overloaded"}', values: 0 0 50x18 }
      - { series: 'tacho_refusals_total{instance="c", code="rate_limit_exceeded"}', values: 0+10x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 6m, exp_samples: [] }
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="TachoOverloaded", severity="critical", instance="a"}', value: 1 }

  - name: the first refused reload, and a later one
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_reloads_total{instance="a", result="refused"}', values: _x5 1x30 2x20 }
      - { series: 'tacho_reloads_total{instance="a", result="applied"}', values: 0+1x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="TachoReloadRefused", severity="warning", instance="a", result="refused"}', value: 1 }
      - { expr: *firing, eval_time: 25m, exp_samples: [] }
      - expr: *firing
        eval_time: 37m
        exp_samples:
          - { labels: '{alertname="TachoReloadRefused", severity="warning", instance="a", result="refused"}', value: 1 }

  - name: spans are lost on one replica, and log lines on another
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_otlp_spans_dropped_total{instance="a"}', values: 0+5x20 }
      - { series: 'tacho_log_lines_dropped_total{instance="a"}', values: 0x20 }
      - { series: 'tacho_otlp_spans_dropped_total{instance="b"}', values: 7x20 }
      - { series: 'tacho_log_lines_dropped_total{instance="b"}', values: 0+5x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="TachoTelemetryLost", severity="warning", instance="a"}', value: 1 }
          - { labels: '{alertname="TachoTelemetryLost", severity="warning", instance="b"}', value: 1 }

  - name: an engine's failures count, but not a few, and not the clients' own
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_requests_total{model="broken"}', values: 0+100x20 }
      - { series: 'tacho_errors_total{model="broken", code="upstream_error"}', values: 0+6x20 }
      - { series: 'tacho_requests_total{model="sound"}', values: 0+100x20 }
      - { series: 'tacho_errors_total{model="sound", code="upstream_error"}', values: 0+4x20 }
      - { series: 'tacho_errors_total{model="sound", code="client_disconnected"}', values: 0+30x20 }
      - { series: 'tacho_errors_total{model="sound", code="upstream_refused"}', values: 0+30x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="TachoRequestsFailing", severity="critical", model="broken"}', value: 1 }

  - name: a tenth of first tokens are slow, but not a hundredth
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_ttft_seconds_bucket{model="slow", le="10.0"}', values: 0+90x20 }
      - { series: 'tacho_ttft_seconds_bucket{model="slow", le="30.0"}', values: 0+100x20 }
      - { series: 'tacho_ttft_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20 }
      - { series: 'tacho_ttft_seconds_bucket{model="fast", le="10.0"}', values: 0+99x20 }
      - { series: 'tacho_ttft_seconds_bucket{model="fast", le="30.0"}', values: 0+100x20 }
      - { series: 'tacho_ttft_seconds_bucket{model="fast", le="+Inf"}', values: 0+100x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="TachoSlowFirstToken", severity="warning", model="slow"}', value: 1 }

  - name: an upstream that goes from down to ejected stays out, and a drained one is no fault
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_upstream_state{upstream="gpu-1", state="down"}', values: 1x2 0x10 }
      - { series: 'tacho_upstream_state{upstream="gpu-1", state="ejected"}', values: 0x2 1x10 }
      - { series: 'tacho_upstream_state{upstream="gpu-2", state="down"}', values: 0x12 }
      - { series: 'tacho_upstream_state{upstream="gpu-2", state="drained"}', values: 1x12 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="TachoUpstreamDown", severity="warning", upstream="gpu-1"}', value: 1 }

  - name: a queue that never empties
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_upstream_queued{upstream="gpu-1"}', values: 3x20 }
      - { series: 'tacho_upstream_queued{upstream="gpu-2"}', values: 9x8 0 9x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="TachoUpstreamSaturated", severity="warning", upstream="gpu-1"}', value: 1 }

  - name: replicas that report the same budget are not summed
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_budget_spent_ratio{instance="a", tenant="acme", unit="cost", per="month"}', values: 0.5x4 0.9x4 }
      - { series: 'tacho_budget_spent_ratio{instance="b", tenant="acme", unit="cost", per="month"}', values: 0.5x4 0.9x4 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="TachoBudgetNearlySpent", severity="info", tenant="acme", unit="cost", per="month"}', value: 1 }

  - name: a webhook that fails, and then is given up
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_webhook_calls_total{result="failed"}', values: 1+1x80 }
      - { series: 'tacho_webhook_calls_total{result="given_up"}', values: _x10 1x70 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="TachoWebhookGivenUp", severity="warning", result="given_up"}', value: 1 }
      - { expr: *firing, eval_time: 75m, exp_samples: [] }

  - name: PostgreSQL goes, the outbox ages, and both recover
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_cluster_store_up{instance="a", store="postgres"}', values: 0x15 1x5 }
      - { series: 'tacho_cluster_store_up{instance="a", store="valkey"}', values: 1x20 }
      - { series: 'tacho_outbox_age_seconds{instance="a"}', values: 0+60x15 0x5 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="TachoPostgresUnreachable", severity="critical", instance="a", store="postgres"}', value: 1 }
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="TachoPostgresUnreachable", severity="critical", instance="a", store="postgres"}', value: 1 }
          - { labels: '{alertname="TachoOutboxBehind", severity="warning", instance="a"}', value: 1 }
      - { expr: *firing, eval_time: 16m, exp_samples: [] }

  - name: Valkey goes
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_cluster_store_up{instance="a", store="valkey"}', values: 1 0x5 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="TachoValkeyUnreachable", severity="critical", instance="a", store="valkey"}', value: 1 }

  - name: Valkey keeps going between scrapes
    interval: 1m
    input_series:
      - *up
      - { series: 'tacho_cluster_store_up{instance="a", store="valkey"}', values: 1x20 }
      - { series: 'tacho_local_admissions_total{instance="a"}', values: 0+3x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="TachoAdmittingLocally", severity="warning", instance="a"}', value: 1 }

  - name: one model misses its objective, one meets it, and one has too few requests to tell
    interval: 1m
    input_series:
      - { series: 'up{job="tacho", instance="a"}', values: 1x30 }
      - { series: 'tacho_slo_target_ratio{model="busy"}', values: 0.95x30 }
      - { series: 'tacho_slo_requests_total{model="busy", result="met"}', values: 0+90x30 }
      - { series: 'tacho_slo_requests_total{model="busy", result="refused"}', values: 0+10x30 }
      - { series: 'tacho_slo_target_ratio{model="lenient"}', values: 0.8x30 }
      - { series: 'tacho_slo_requests_total{model="lenient", result="met"}', values: 0+90x30 }
      - { series: 'tacho_slo_requests_total{model="lenient", result="slow"}', values: 0+10x30 }
      - { series: 'tacho_slo_target_ratio{model="quiet"}', values: 0.95x30 }
      - { series: 'tacho_slo_requests_total{model="quiet", result="met"}', values: 0x30 }
      - { series: 'tacho_slo_requests_total{model="quiet", result="slow"}', values: 0+1x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="TachoGoodputLow", severity="warning", model="busy"}', value: 1 }
