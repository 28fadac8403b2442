# Merge this into your Parca configuration, with one target for each trace.
scrape_configs:
  - job_name: heaptrace
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:9466"]
    profiling_config:
      pprof_config:
        memory: { enabled: true, path: /debug/pprof/allocs }
        # Parca asks for these unless it is told not to, and heaptrace has none of them.
        block: { enabled: false }
        goroutine: { enabled: false }
        mutex: { enabled: false }
        process_cpu: { enabled: false }
