apiVersion: 1
providers:
  - name: Strata
    type: file
    options:
      path: /etc/grafana/dashboards
