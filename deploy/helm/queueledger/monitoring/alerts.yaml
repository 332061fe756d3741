groups:
  - name: queueledger
    rules:
      - alert: QueueledgerAdmissionDown
        expr: absent(queueledger_part_working{part="admission"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No admission replica is serving, so new workloads in NamespaceQueues are refused.
          description: Running pods and ordinary Queues are not affected. Run `queueledger doctor`.
      - alert: QueueledgerAdmissionSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (le, webhook) (rate(queueledger_admission_duration_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook {{ $labels.webhook }} is near the API server's timeout.
          description: Give the admission role more CPU or more replicas.
      - alert: QueueledgerNoReconciler
        expr: absent(queueledger_leading{role="reconciler"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No reconciler leads, so new NamespaceQueues do not become Ready.
          description: The ledger's alerts cannot fire until a reconciler leads. See the reconciler's log.
      - alert: QueueledgerHierarchyOff
        expr: max(queueledger_queues_unenforced{reason="HierarchyUnsupported"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Volcano no longer enforces the limits of {{ $value }} NamespaceQueues.
          description: The scheduler's ConfigMap was reset or removed. Restore it, or run `queueledger plan`.
      - alert: QueueledgerLimitsNotEnforced
        expr: max by (reason) (queueledger_queues_unenforced{reason!="HierarchyUnsupported"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} NamespaceQueues report {{ $labels.reason }}."
          description: Such a guarantee is not charged. `queueledger doctor` gives the cause and the fix.
      - alert: QueueledgerPartFailing
        expr: min by (part) (queueledger_part_working) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The part {{ $labels.part }} keeps failing.
          description: The pod's log has the cause, in a line that begins with the part's name.
      - alert: QueueledgerGpuActivityUnread
        expr: max by (cluster) (queueledger_gpu_activity_unread_hours) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: GPU activity in {{ $labels.cluster }} cannot be read from Prometheus.
          description: Bills are not affected. The API's log has the cause, and the hours fill in afterwards.
      - alert: QueueledgerLedgerBehind
        expr: max by (cluster) (queueledger_watermark_lag_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The ledger is {{ $value | humanizeDuration }} behind {{ $labels.cluster }}.
          description: >-
            See which of Kafka, PostgreSQL, the projector and the cluster's collector is down. Do not
            restart a collector that has a backlog. If the cluster is gone for good, run `queueledger clusters retire`.
      - alert: QueueledgerBacklogFilling
        expr: max(queueledger_backlog_used) > 0.25
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The collector's backlog is {{ $value | humanizePercentage }} full.
          description: >-
            Bring back Kafka, or PostgreSQL if there is no Kafka. Do not restart the collector, since
            the backlog is in its memory. Once it is full, short-lived pods may go unbilled.
      - alert: QueueledgerConsumerLag
        expr: max by (partition) (queueledger_consumer_lag) > 100000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Partition {{ $labels.partition }} has {{ $value }} events waiting.
          description: Add projectors, up to one a partition, or speed up the database.
      - alert: QueueledgerGap
        expr: max by (cluster) (queueledger_gaps) > 0
        labels: {severity: info}
        annotations:
          summary: Changes in {{ $labels.cluster }} were lost or seen late in the last day.
          description: "`queueledger usage` lists the gaps and marks what is estimated."
      - alert: QueueledgerLossUnknown
        expr: max by (cluster) (queueledger_gaps_loss_unknown) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods in {{ $labels.cluster }} may have gone unbilled in the last day.
          description: "`queueledger usage -o json` gives the times, and `queueledger import` can fill them."
      - alert: QueueledgerEventsQuarantined
        expr: max(queueledger_events_quarantined) > max(queueledger_events_quarantined offset 1h)
        labels: {severity: warning}
        annotations:
          summary: Events were quarantined in the last hour, so some usage may be missing.
          description: "`queueledger audit quarantine` lists them with their causes."
      - alert: QueueledgerWritesRefused
        expr: >-
          sum by (resource, code)
          (rate(queueledger_kubernetes_writes_total{code=~"401|403|422|429|5.."}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server answers {{ $labels.code }} to writes of {{ $labels.resource }}.
          description: Run `queueledger doctor`, which checks each role's permissions.
  # Only the leading reconciler has these gauges. Looking back keeps an alert firing while the
  # leader changes, so that it is not sent again.
  - name: queueledger-budgets
    rules:
      - alert: QueueledgerBudgetThresholdReached
        expr: max by (budget, tenant, queue) (max_over_time(queueledger_budget_state{state="Warning"}[5m]))
        labels: {severity: info}
        annotations:
          summary: The Budget {{ $labels.budget }} has reached one of its thresholds.
          description: "`queueledger budgets` shows its spend and forecast."
      - alert: QueueledgerBudgetExhausted
        expr: max by (budget, tenant, queue) (max_over_time(queueledger_budget_state{state="Exhausted"}[5m]))
        labels: {severity: warning}
        annotations:
          summary: The Budget {{ $labels.budget }} is used up.
          description: New workloads are still admitted. `queueledger budgets` shows its spend.
      - alert: QueueledgerBudgetBlocking
        expr: max by (budget, tenant, queue) (max_over_time(queueledger_budget_state{state="Blocking"}[5m]))
        labels: {severity: warning}
        annotations:
          summary: The Budget {{ $labels.budget }} is used up, and refuses new workloads.
          description: The block lasts until the period ends or the limit is raised.
      - alert: QueueledgerBudgetForecastOver
        expr: >-
          max by (budget) (max_over_time(queueledger_budget_forecast[5m])) > 1
          unless max by (budget) (max_over_time(queueledger_budget_used[5m])) >= 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: The Budget {{ $labels.budget }} is heading for {{ $value | humanizePercentage }}.
          description: "`queueledger budgets` shows when it runs out."
      - alert: QueueledgerBudgetUnknown
        expr: max by (budget, tenant, queue) (max_over_time(queueledger_budget_state{state="Unknown"}[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Budget {{ $labels.budget }} cannot be measured, or names something unknown.
          description: "`queueledger budgets` gives the cause."
      - alert: QueueledgerBudgetAlertsUndelivered
        expr: max by (receiver) (max_over_time(queueledger_budget_alerts_undelivered[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Budgets' alerts are not reaching {{ $labels.receiver }}.
          description: The reconciler's log has the cause. They are retried for three days.
