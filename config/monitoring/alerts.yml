# Example alert rules for Prometheus. They expect the scrape job to be named "nvmerail".
groups:
  - name: nvmerail
    rules:
      - alert: NvmerailDown
        expr: up{job="nvmerail"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. See `systemctl status nvmerail`."
      - alert: NvmerailNotReady
        expr: nvmerail_ready == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /ready says why."
      - alert: NvmerailWorkerStuck
        expr: nvmerail_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A worker of {{ $labels.instance }} makes no progress. Check the drives in the kernel log."
      - alert: NvmerailListenerDown
        expr: nvmerail_listener_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.address }} takes no clients. The /ready of {{ $labels.instance }} says why."
      - alert: NvmerailKeysAtTheMemoryBudget
        expr: nvmerail_memory_index_full == 1 and on (instance) nvmerail_info{when_full="refuse"}
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses new keys. Delete some, or give the node more memory."
      - alert: NvmerailClientsAtTheMemoryBudget
        expr: increase(nvmerail_memory_refusals_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has refused memory to clients. Look for stalled ones, or give the node more memory."
      - alert: NvmerailLogDropped
        expr: increase(nvmerail_log_dropped_lines_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops lines of its log. Check what reads its standard error."
      - alert: NvmerailDriveDown
        expr: nvmerail_drive_state{state!="ok"} == 1
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.drive }} is {{ $labels.state }}, and its keys are unavailable. Bring it back, or replace it."
      - alert: NvmerailDamagedKeys
        expr: nvmerail_drive_damaged_keys > 0
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.drive }} has damaged values. `nvmerail status` names them; store them again."
      - alert: NvmerailCrcFailures
        expr: sum by (instance) (increase(nvmerail_crc_failures_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Data failed its CRC on {{ $labels.instance }}. Without damaged keys, suspect the network or a client."
      - alert: NvmerailRdmaErrors
        expr: sum by (instance) (increase(nvmerail_rdma_failed_completions_total{status!="wr_flush_err"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "RDMA transfers fail on {{ $labels.instance }}. Unless a client died, suspect the network."
      - alert: NvmerailDriveErrors
        expr: increase(nvmerail_drive_io_errors_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} fails reads or writes."
      - alert: NvmerailDriveUnsteady
        expr: increase(nvmerail_drive_remounts_total[1h]) > 0 or increase(nvmerail_drive_retries_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} has failed and come back, or has needed retries. Check it and its link."
      - alert: NvmerailDriveFilling
        expr: nvmerail_drive_free_bytes / nvmerail_drive_capacity_bytes < 0.1 and on (instance) nvmerail_info{when_full="refuse"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} is over 90% full. Delete values, or add a drive or a node."
      - alert: NvmerailKeysRunningOut
        expr: nvmerail_drive_free_keys / nvmerail_drive_max_keys < 0.1 and on (instance) nvmerail_info{when_full="refuse"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} has room for few more keys. Delete some, or move to a higher max_keys."
      - alert: NvmerailEtcdUnusable
        expr: nvmerail_cluster_etcd_error == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} cannot follow etcd, so no slot can move or fail over. nvmerail cluster status gives the cause."
      - alert: NvmerailTooFewCopies
        expr: nvmerail_cluster_short_slots > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} slots of shard {{ $labels.shard }} have too few copies. nvmerail cluster status shows the time left to repair."
      - alert: NvmerailRepairStuck
        expr: nvmerail_cluster_short_slots > 0 and (nvmerail_cluster_repair_seconds_left == 0 or nvmerail_cluster_repair_seconds_left > 86400)
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "The missing copies of shard {{ $labels.shard }} will not be rebuilt within a day. Bring a node back, add one, or raise moves.rate."
      - alert: NvmerailMoveStalled
        # A source cannot tell a learner that is down from one that is busy, so this also looks at the whole job.
        expr: nvmerail_move_stalled == 1 or (nvmerail_move_slots_left > 0 unless on (job) (increase(nvmerail_move_copied_bytes_total[5m]) > 0 or increase(nvmerail_move_pauses_total[5m]) > 0))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A move of shard {{ $labels.shard }} makes no progress. nvmerail status or nvmerail cluster status gives the cause."
      - alert: NvmerailScrubStalled
        expr: nvmerail_drive_scrub_progress_ratio < 1 and increase(nvmerail_drive_scrubbed_bytes_total[6h]) == 0 and nvmerail_drive_keys > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The scrub of drive {{ $labels.drive }} is off, or gets no memory."
      - alert: NvmerailSmartWarning
        expr: nvmerail_smart_critical_warning > 0
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.drive }} raises a SMART warning. Empty it with nvmerail drive remove while it still serves."
      - alert: NvmerailDriveWornOut
        expr: nvmerail_smart_endurance_used_ratio > 0.9
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} has used over 90% of its rated life."
      - alert: NvmerailDriveHot
        expr: nvmerail_smart_temperature_celsius > 75
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} is above 75 degrees Celsius. Check the airflow."
      - alert: NvmerailWorkerSaturated
        expr: rate(nvmerail_worker_busy_seconds_total[5m]) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.worker }} of shard {{ $labels.shard }} is the limit. Add workers."
      - alert: NvmerailSlowRequests
        expr: sum by (instance, shard) (rate(nvmerail_slow_requests_total[5m])) > 0.01 * sum by (instance, shard) (rate(nvmerail_operations_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of the requests to shard {{ $labels.shard }} are slow. nvmerail status --watch shows where their time goes."
      - alert: NvmerailDriveSlow
        expr: histogram_quantile(0.99, rate(nvmerail_drive_io_duration_seconds_bucket{op="read"}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.drive }} takes over 50 ms for 1% of its reads. Compare it with the others, and check its SMART log."
      - alert: NvmerailReloadFailed
        expr: nvmerail_reload_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not reload its secrets, and still takes the earlier ones. nvmerail status gives the cause."
