# A fault in Strata costs a recompute and never an answer, so none of these needs to wake anyone.
groups:
  - name: strata
    rules:
      - alert: StrataDamagedData
        expr: |
          sum by (instance, cause) (increase(vllm:strata_errors_total{
            cause=~"bad_checksum|bad_header|wrong_file|wrong_size|unreadable_file"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged cache files ({{ $labels.cause }})"
          description: They were dropped. Run `strata verify`, and check the drive's health.

      - alert: StrataTransfersFailing
        expr: |
          sum by (instance, cause) (increase(vllm:strata_errors_total{
            cause=~"read_error|write_error|folder|hung_disk|failing_disk|slow_load|slow_job|device"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot move KV ({{ $labels.cause }})"
          description: The server's log has the first error of each cause, with its folder.

      - alert: StrataDroppingSaves
        expr: |
          sum by (instance, cause) (rate(vllm:strata_dropped_blocks_total{
            cause=~"no_room|gpu_pins|disk_behind"}[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} computes KV faster than it stores it ({{ $labels.cause }})"
          description: Raise dram_size, or add a drive to disk_path.

      - alert: StrataStallingSteps
        expr: sum by (instance, engine) (rate(vllm:strata_stall_seconds_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Forward passes on {{ $labels.instance }} wait for layer-wise loads"
          description: Run `strata doctor` on the drive, or set layerwise to never.

      - alert: StrataFewHits
        expr: |
          sum by (instance) (rate(vllm:strata_hit_tokens_total[30m]))
            / (sum by (instance) (rate(vllm:strata_lookup_tokens_total[30m])) > 100) < 0.05
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Strata serves under 5% of what the GPU's cache lacks on {{ $labels.instance }}"
          description: Prompts share no prefixes, come back to other replicas, or outgrow the tiers.
