global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: usher
    static_configs:
      - targets: ["usher:8081"]
