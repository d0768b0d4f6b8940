# Scrape each replica's admin listener in a job named "tacho". "critical" means that requests are failing or
# receipts are at risk. Sums keep `namespace`, which tells deployments apart on Kubernetes and is empty elsewhere.
groups:
  - name: tacho-gateway
    rules:
      - alert: TachoDown
        expr: max by (namespace) (up{job="tacho"}) == 0 or absent(up{job="tacho"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica of Tacho can be scraped. It is down, or the read token is wrong.

      - alert: TachoReplicaDown
        expr: up{job="tacho"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Keep its data folder, which may hold receipts."

      - alert: TachoLedgerUnavailable
        expr: tacho_ledger_available == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses requests, since it cannot record receipts. Check its disk."

      - alert: TachoOverloaded
        expr: sum by (namespace, instance) (rate(tacho_refusals_total{code="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} turns requests away at one of its [limits]. Raise it, or add a replica."

      # A counter first appears at 1, where increase() sees no change.
      - alert: TachoReloadRefused
        expr: >-
          increase(tacho_reloads_total{result="refused"}[15m]) > 0
          or (tacho_reloads_total{result="refused"} unless tacho_reloads_total{result="refused"} offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration, and may not start with it. Its log says why."

      - alert: TachoTelemetryLost
        expr: rate(tacho_otlp_spans_dropped_total[5m]) > 0 or rate(tacho_log_lines_dropped_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops spans or log lines, since their reader is slow or down."

  - name: tacho-traffic
    rules:
      # Not counted: a client that leaves, an upstream's 4xx, and a tenant at its own limits.
      - alert: TachoRequestsFailing
        expr: >-
          sum by (namespace, model) (rate(tacho_errors_total{
            code!~"client_disconnected|client_stalled|stopped_by_operator|upstream_refused|context_length_exceeded"
          }[5m]))
          / sum by (namespace, model) (rate(tacho_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: TachoSlowFirstToken
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(tacho_ttft_seconds_bucket[5m]))) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: One in twenty requests for {{ $labels.model }} waits over 10 s for its first token.

      # Only for models that have an `slo`, and with at least 20 requests in the window.
      - alert: TachoGoodputLow
        expr: >-
          sum by (namespace, model) (rate(tacho_slo_requests_total{result="met"}[10m]))
          / sum by (namespace, model) (rate(tacho_slo_requests_total[10m]))
          < max by (namespace, model) (tacho_slo_target_ratio)
          and sum by (namespace, model) (increase(tacho_slo_requests_total[10m])) >= 20
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} meet its objective.
            `tacho capacity` says at which load it breaks.

      - alert: TachoUpstreamDown
        expr: max by (namespace, upstream) (tacho_upstream_state{state=~"down|ejected"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} is out of service for at least one replica. `tacho upstreams` says why."

      - alert: TachoUpstreamSaturated
        expr: sum by (namespace, upstream) (tacho_upstream_queued) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} has had a queue for 15 minutes."

      # Every replica reports the same budgets, so they are not summed.
      - alert: TachoBudgetNearlySpent
        expr: max by (namespace, tenant, unit, per) (tacho_budget_spent_ratio) >= 0.9
        labels: { severity: info }
        annotations:
          summary: >-
            {{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its budget
            ({{ $labels.unit }}, {{ $labels.per }}).

      - alert: TachoWebhookGivenUp
        expr: >-
          increase(tacho_webhook_calls_total{result="given_up"}[1h]) > 0
          or (tacho_webhook_calls_total{result="given_up"} unless tacho_webhook_calls_total{result="given_up"} offset 1h)
        labels: { severity: warning }
        annotations:
          summary: A warning about a budget never reached the webhook.

  - name: tacho-cluster
    rules:
      - alert: TachoPostgresUnreachable
        expr: tacho_cluster_store_up{store="postgres"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach PostgreSQL. Receipts wait on its disk, and it learns of no revocation."

      - alert: TachoValkeyUnreachable
        expr: tacho_cluster_store_up{store="valkey"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Valkey. Its rates are local, and budgets refuse or may be passed."

      - alert: TachoOutboxBehind
        expr: tacho_outbox_age_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A receipt has waited {{ $value | humanizeDuration }} on {{ $labels.instance }}. Reports lack it.

      # Outages that are each too short for TachoValkeyUnreachable.
      - alert: TachoAdmittingLocally
        expr: rate(tacho_local_admissions_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps admitting requests without Valkey."
