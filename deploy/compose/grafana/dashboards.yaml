apiVersion: 1
providers:
  - name: Tacho
    type: file
    options: { path: /etc/grafana/dashboards }
