# Every API process reports the whole farm, so each rule takes `max` over instances before it adds anything up.
# docs/monitoring.md says what to do about each alert, and alerts.test.yml shows when it fires.
groups:
  - name: diffusion-farm
    rules:
      - alert: FarmDown
        expr: max(up{job="diffusion-farm"}) == 0 or absent(up{job="diffusion-farm"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API process gives metrics. The API or Postgres is down, or the key was revoked.

      - alert: FarmNoWorkerForModel
        expr: >
          max by (model) (farm_jobs_queued) > 0
          and max by (model) (farm_model_workers) == 0
          and max by (model) (farm_model_paused) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs of {{ $labels.model }} are queued, and no worker takes that model.

      - alert: FarmJobsWaitLong
        expr: max by (model) (farm_oldest_wait_seconds) > 1800 and max by (model) (farm_model_paused) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job of {{ $labels.model }} has been queued for over 30 minutes.

      # Failures that a request or a budget caused are the caller's, and are left out.
      - alert: FarmJobsFailing
        expr: >
          sum by (model) (max by (model, code) (increase(farm_jobs_failed_total{
            code!~"invalid_request|too_large|content_filtered|unreachable|over_budget|deadline_exceeded|upstream_failed"
          }[15m]))) > 2
          > 0.1 * max by (model) (increase(farm_job_render_seconds_count[15m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than one job of {{ $labels.model }} fails for every ten that succeed.

      - alert: FarmWorkerFailing
        expr: max(farm_workers{state="failing"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker is failing. `farm workers list` gives the cause.

      - alert: FarmKeeperBehind
        expr: max(farm_keeper_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No keeper is working. Webhooks, lost workers' jobs and budgets all wait for one.
