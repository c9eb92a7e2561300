apiVersion: 1

providers:
  - name: usher
    type: file
    options:
      path: /var/lib/grafana/dashboards
