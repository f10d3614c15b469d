# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the farm is down only when every API process is
    interval: 1m
    input_series:
      - {series: 'up{job="diffusion-farm", instance="a"}', values: 0x20}
      - {series: 'up{job="diffusion-farm", instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: FarmDown, eval_time: 11m}
      - alertname: FarmDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No API process gives metrics. The API or Postgres is down, or the key was revoked.

  - name: a queue with no worker alerts, unless its model is paused or it is empty
    interval: 1m
    input_series:
      - {series: 'farm_jobs_queued{model="stuck"}', values: 3x60}
      - {series: 'farm_model_workers{model="stuck"}', values: 0x60}
      - {series: 'farm_model_paused{model="stuck"}', values: 0x60}
      - {series: 'farm_oldest_wait_seconds{model="stuck"}', values: 0+60x60}
      - {series: 'farm_jobs_queued{model="paused"}', values: 3x60}
      - {series: 'farm_model_workers{model="paused"}', values: 0x60}
      - {series: 'farm_model_paused{model="paused"}', values: 1x60}
      - {series: 'farm_oldest_wait_seconds{model="paused"}', values: 0+60x60}
      - {series: 'farm_jobs_queued{model="unused"}', values: 0x60}
      - {series: 'farm_model_workers{model="unused"}', values: 0x60}
      - {series: 'farm_model_paused{model="unused"}', values: 0x60}
    alert_rule_test:
      - {alertname: FarmNoWorkerForModel, eval_time: 9m}
      - alertname: FarmNoWorkerForModel
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: stuck}
            exp_annotations:
              summary: Jobs of stuck are queued, and no worker takes that model.
      - {alertname: FarmJobsWaitLong, eval_time: 35m}
      - alertname: FarmJobsWaitLong
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, model: stuck}
            exp_annotations:
              summary: A job of stuck has been queued for over 30 minutes.

  - name: failures alert when they are the farm's own, several, and a large share
    interval: 1m
    input_series:
      - {series: 'farm_jobs_failed_total{model="broken", code="engine_crashed"}', values: 0+1x30}
      - {series: 'farm_job_render_seconds_count{model="broken"}', values: 0x30}
      - {series: 'farm_jobs_failed_total{model="misused", code="invalid_request"}', values: 0+9x30}
      - {series: 'farm_job_render_seconds_count{model="misused"}', values: 0x30}
      - {series: 'farm_jobs_failed_total{model="busy", code="render_failed"}', values: 0+1x30}
      - {series: 'farm_job_render_seconds_count{model="busy"}', values: 0+50x30}
      - {series: 'farm_jobs_failed_total{model="once", code="render_failed", instance="a"}', values: 0x9 1x20}
      - {series: 'farm_jobs_failed_total{model="once", code="render_failed", instance="b"}', values: 0x9 1x20}
      - {series: 'farm_jobs_failed_total{model="once", code="render_failed", instance="c"}', values: 0x9 1x20}
      - {series: 'farm_job_render_seconds_count{model="once"}', values: 0x30}
    alert_rule_test:
      - alertname: FarmJobsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: broken}
            exp_annotations:
              summary: More than one job of broken fails for every ten that succeed.

  - name: a worker that recovers soon raises nothing
    interval: 1m
    input_series:
      - {series: 'farm_workers{state="failing"}', values: 1x3 0x5 1x10}
    alert_rule_test:
      - {alertname: FarmWorkerFailing, eval_time: 6m}
      - alertname: FarmWorkerFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A worker is failing. `farm workers list` gives the cause.

  - name: a keeper that has stopped
    interval: 1m
    input_series:
      - {series: farm_keeper_lag_seconds, values: 0x9 60+60x10}
    alert_rule_test:
      - {alertname: FarmKeeperBehind, eval_time: 10m}
      - alertname: FarmKeeperBehind
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No keeper is working. Webhooks, lost workers' jobs and budgets all wait for one.
