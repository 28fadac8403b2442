groups:
  - name: heaptrace
    rules:
      - alert: HeapSiteKeepsGrowing
        # 10 MiB an hour, for longer than most caches take to fill.
        expr: deriv(heaptrace_site_live_bytes[1h]) * 3600 > 10 * 1024 * 1024
        for: 3h
        annotations:
          summary: "{{ $labels.function }} in {{ $labels.process }} grows by {{ $value | humanize1024 }}B an hour"
      - alert: HeaptraceLosesEvents
        expr: heaptrace_lost_events_total > 0
        annotations:
          summary: "Live figures on {{ $labels.instance }} are uncertain; raise --sample-bytes or --buffer-size"
      - alert: HeaptraceIsDown
        expr: up{job="heaptrace"} == 0
        for: 10m
        annotations:
          summary: "The trace on {{ $labels.instance }} has ended; its journal says why"
