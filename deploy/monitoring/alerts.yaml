# Prometheus alert rules. The thresholds are starting points; docs/telemetry.md lists them.
groups:
  - name: modelbay-serving
    rules:
      - alert: ModelbayDown
        expr: up{job="modelbay"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server is down, or it refuses the scrape's key. Prometheus' page of targets says which.

      - alert: ModelbayBackendNotReady
        expr: max by (instance, backend) (modelbay_backend_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.backend }} on {{ $labels.instance }} cannot answer"
          description: See `modelbay status {{ $labels.backend }}` and `modelbay logs {{ $labels.backend }}`.

      - alert: ModelbayRequestsFail
        expr: |
          sum by (instance, backend) (rate(modelbay_requests_total{code!~"ok|cancelled|invalid_input|too_large|queue_full"}[5m]))
            / sum by (instance, backend) (rate(modelbay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.backend }} on {{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests"
          description: See `modelbay logs {{ $labels.backend }}`. If it began with a switch, roll back.

      - alert: ModelbayQueueFull
        expr: |
          sum by (instance, backend) (rate(modelbay_requests_total{code="queue_full"}[5m]))
            / sum by (instance, backend) (rate(modelbay_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} on {{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests"
          description: Give it more `workers`, or limit the `rate` of its callers' keys.

      - alert: ModelbayShedsRequests
        expr: rate(modelbay_shed_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanize }} requests a second"
          description: It is at `max_requests` or `max_queue_size`, or its job store is full. The callers' errors say which.

      - alert: ModelbayQueueSlow
        # Jobs and batches wait by design, and are not among the queue's items.
        expr: |
          histogram_quantile(0.95, sum by (instance, backend, le) (rate(modelbay_queue_duration_seconds_bucket[5m]))) > 1
            and max by (instance, backend) (max_over_time(modelbay_queue_items[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.backend }} on {{ $labels.instance }} wait {{ $value | humanizeDuration }} at p95"
          description: Give it more `workers`. The waits of jobs and batches count too.

      - alert: ModelbayFirstTokenSlow
        # The first token after a sleep includes the load.
        expr: |
          histogram_quantile(0.95, sum by (instance, backend, le) (rate(modelbay_time_to_first_token_seconds_bucket[5m]))) > 5
            and min by (instance, backend) (min_over_time(modelbay_backend_state{state="Running"}[5m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} on {{ $labels.instance }} takes {{ $value | humanizeDuration }} to its first token at p95"
          description: Prompts are long, or generations wait for room. See `max_batch_size` and the option `cache_tokens`.

      - alert: ModelbayWorkersRestart
        expr: sum by (instance, backend) (increase(modelbay_worker_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.backend }} on {{ $labels.instance }} keep dying or hanging"
          description: See `modelbay logs {{ $labels.backend }}`.

      - alert: ModelbayRequestsDenied
        expr: sum by (instance, key, code) (rate(modelbay_denied_requests_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering {{ $labels.code }} to {{ $labels.key }}"
          description: A client has a wrong token, or is over its key's role, scope or rate. See `modelbay keys`.

  - name: modelbay-rollouts
    rules:
      - alert: ModelbayTrialFails
        expr: modelbay_trial_failures_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}:{{ $labels.version }}, on trial in {{ $labels.backend }}, fails where the old version does not"
          description: The server rolls a canary or a probation back at `max_failures`. See `modelbay status {{ $labels.backend }}`.

      - alert: ModelbayTrialDisagrees
        expr: modelbay_trial_agreement < 0.9 and modelbay_trial_compared_total >= 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}:{{ $labels.version }}, on trial in {{ $labels.backend }}, agrees on only {{ $value | humanizePercentage }} of outputs"
          description: Check that this is meant before you promote it.

      - alert: ModelbayRolloutUndone
        expr: increase(modelbay_rollouts_total{outcome=~"rolled_back|failed"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A rollout of {{ $labels.backend }} on {{ $labels.instance }} has ended as {{ $labels.outcome }}"
          description: "`modelbay audit {{ $labels.backend }}` says why."

  - name: modelbay-capacity
    rules:
      - alert: ModelbayOverMemoryBudget
        expr: modelbay_memory_used_bytes > modelbay_memory_budget_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The workers on {{ $labels.instance }} have grown past memory_budget"
          description: Let more backends sleep, give them a `memory_limit`, or raise the budget.

      - alert: ModelbayEvictsOften
        expr: sum by (instance) (increase(modelbay_evictions_total[15m])) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Backends on {{ $labels.instance }} keep putting each other to sleep"
          description: Each time, requests wait for a load. Raise `memory_budget`, or move backends to another server.

      - alert: ModelbayJobsWait
        expr: modelbay_jobs_oldest_queued_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job for {{ $labels.backend }} on {{ $labels.instance }} has waited {{ $value | humanizeDuration }}"
          description: Jobs run behind live traffic. Give the backend more `workers`, or see `modelbay jobs`.

      - alert: ModelbayJobsFail
        expr: |
          sum by (instance, backend) (increase(modelbay_jobs_finished_total{status="failed"}[15m]))
            / sum by (instance, backend) (increase(modelbay_jobs_finished_total[15m])) > 0.1
            and sum by (instance, backend) (increase(modelbay_jobs_finished_total{status="failed"}[15m])) >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs for {{ $labels.backend }} on {{ $labels.instance }} fail"
          description: "`modelbay jobs` lists them."

      - alert: ModelbayJobStoreFills
        expr: modelbay_job_store_used_ratio > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The job store on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Clear finished jobs, shorten `job_ttl`, or raise `max_jobs` and `max_jobs_size`.
