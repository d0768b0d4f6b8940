# Takes the replicas' spans, and only counts them in its log. To keep them, add an exporter for your tracing system.
receivers:
  otlp:
    protocols:
      http: { endpoint: "0.0.0.0:4318" }

processors:
  memory_limiter: { check_interval: 1s, limit_mib: 256 }
  batch: {}

exporters:
  debug: { verbosity: basic }

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
