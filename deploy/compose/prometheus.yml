global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Each replica counts for itself, so none is scraped through the balancer. The alerts know the job by this name.
  - job_name: tacho
    authorization:
      credentials_file: /run/secrets/tacho-read-token
    static_configs:
      - targets: ["tacho-1:4101", "tacho-2:4101", "tacho-3:4101"]
