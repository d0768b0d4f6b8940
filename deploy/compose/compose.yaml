# Three replicas behind a balancer, their two stores, an engine, and what watches them. See docs/deploy.md.
name: tacho

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  # The default driver never rotates, and there is a line for each request.
  logging: { driver: local }

x-tacho: &tacho
  <<: *service
  # tacho-1 builds it for all.
  image: tacho:local
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  # Above timeouts.drain in tacho/tacho.toml, or Docker would kill streams that Tacho is still finishing.
  stop_grace_period: 11m

x-replica: &replica
  <<: *tacho
  command: [--config, /etc/tacho/tacho.toml]
  environment:
    TACHO_ADMIN_TOKEN: ${TACHO_ADMIN_TOKEN:?set it in .env}
    TACHO_ADMIN_READ_TOKEN: ${TACHO_ADMIN_READ_TOKEN:?set it in .env}
    TACHO_POSTGRES_PASSWORD: ${TACHO_POSTGRES_PASSWORD:?set it in .env}
    TACHO_VALKEY_PASSWORD: ${TACHO_VALKEY_PASSWORD:?set it in .env}
  # The variables that `api_key_env` names.
  env_file: [{ path: providers.env, required: false }]
  extra_hosts: ["host.docker.internal:host-gateway"]
  networks: [default, stores]
  # This also stops them after the replicas, which need them to drain.
  depends_on:
    postgres: { condition: service_healthy }
    valkey: { condition: service_healthy }
    engine: { condition: service_started }
    collector: { condition: service_started }

services:
  # Not one service scaled to three: each needs a name and a volume of its own, for its outbox.
  # The configuration is mounted as a folder, since a mounted file keeps its old text when an editor replaces it.
  tacho-1:
    <<: *replica
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    hostname: tacho-1
    volumes: ["./tacho:/etc/tacho:ro", "tacho-1:/var/lib/tacho"]
  tacho-2:
    <<: *replica
    hostname: tacho-2
    volumes: ["./tacho:/etc/tacho:ro", "tacho-2:/var/lib/tacho"]
  tacho-3:
    <<: *replica
    hostname: tacho-3
    volumes: ["./tacho:/etc/tacho:ro", "tacho-3:/var/lib/tacho"]

  balancer:
    <<: *service
    image: nginxinc/nginx-unprivileged:1.30.6-alpine
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    ports: ["127.0.0.1:4100:4100", "127.0.0.1:4101:4101"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    ulimits: { nofile: 65536 }
    # It stops first, and on this signal it waits for its streams.
    stop_signal: SIGQUIT
    stop_grace_period: 11m
    depends_on: [tacho-1, tacho-2, tacho-3]

  # It asks for no key, so its port is not published. The first start downloads 710 MB.
  engine:
    <<: *tacho
    entrypoint: [tacho, engine, serve, --listen, "0.0.0.0:4102"]
    command: [--model, ibm-granite/granite-4.0-350m]
    volumes: ["models:/var/lib/tacho"]
    # The image's check is for a gateway. The replicas check the engine themselves.
    healthcheck: { disable: true }

  postgres:
    <<: *service
    image: postgres:18.1-alpine
    environment:
      POSTGRES_USER: tacho
      POSTGRES_PASSWORD: ${TACHO_POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [stores]
    shm_size: 256m
    stop_grace_period: 1m
    healthcheck:
      # By TCP, since the server that first sets the database up answers on the socket alone, and then stops.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tacho]
      interval: 5s
      start_period: 1m

  valkey:
    <<: *service
    image: valkey/valkey:9.0.8-alpine
    # Counters are rebuilt from the ledger, so nothing is saved. Evicting a hold would let a budget be passed.
    command:
      - valkey-server
      - --save
      - ""
      - --maxmemory
      - 512mb
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${TACHO_VALKEY_PASSWORD:?set it in .env}
    environment:
      REDISCLI_AUTH: ${TACHO_VALKEY_PASSWORD:?set it in .env}
    networks: [stores]
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 5s

  collector:
    <<: *service
    image: otel/opentelemetry-collector:0.136.0
    read_only: true
    cap_drop: [ALL]
    volumes: ["./collector.yaml:/etc/otelcol/config.yaml:ro"]

  # Not read-only, since Compose must write the secret into it.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    cap_drop: [ALL]
    ports: ["127.0.0.1:9090:9090"]
    secrets: [tacho-read-token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.4.13
    cap_drop: [ALL]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:?set it in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tacho.json
      # Each of these would call Grafana's servers, or Gravatar's.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/tacho.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/tacho.yaml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

networks:
  stores: { internal: true }

secrets:
  tacho-read-token: { environment: TACHO_ADMIN_READ_TOKEN }

volumes:
  tacho-1:
  tacho-2:
  tacho-3:
  models:
  postgres:
  prometheus:
  grafana:
