# MODEL=Qwen/Qwen3-8B CACHE_DIR=/mnt/nvme docker compose -f deploy/compose.yaml up
name: strata

services:
  strata:
    build: ..
    image: strata-vllm
    command: ["${MODEL:?set MODEL to the model to serve}"]
    environment:
      HF_TOKEN:
      STRATA_DRAM_SIZE:
      STRATA_DISK_SIZE:
      VLLM_NO_USAGE_STATS: "1"
    volumes:
      - type: bind
        source: "${CACHE_DIR:?set CACHE_DIR to a folder on the NVMe drive}"
        target: /cache
    ports: ["127.0.0.1:8000:8000"]
    # For the messages between vLLM's ranks. Strata's DRAM is not in /dev/shm.
    shm_size: 8gb
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Read-only and without accounts, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/strata.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/strata.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/strata.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/strata.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
