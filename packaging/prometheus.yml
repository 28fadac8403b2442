# Merge this into your Prometheus configuration, with one target for each trace.
scrape_configs:
  - job_name: heaptrace
    scrape_interval: 30s
    # heaptrace never sends more.
    sample_limit: 300
    static_configs:
      - targets: ["127.0.0.1:9466"]

rule_files:
  - heaptrace.rules.yml
