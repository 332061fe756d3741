# For `promtool test rules`.
rule_files: [../../deploy/helm/queueledger/monitoring/alerts.yaml]
tests:
  - name: a block fires once while the leader changes, and ends with the block
    interval: 1m
    input_series:
      - series: queueledger_budget_state{pod="a", budget="b", tenant="vision", state="Blocking"}
        values: 1x4 stale
      - series: queueledger_budget_state{pod="b", budget="b", tenant="vision", state="Blocking"}
        values: _x8 1x4 stale
    promql_expr_test:
      - &firing
        expr: count(ALERTS{alertname="QueueledgerBudgetBlocking", tenant="vision"})
        eval_time: 7m
        exp_samples: [{value: 1}]
      - {<<: *firing, eval_time: 8m}
      - {<<: *firing, eval_time: 20m, exp_samples: []}
  - name: each state, a forecast and a dead receiver have their own alert
    interval: 1m
    input_series:
      - {series: 'queueledger_budget_state{budget="fine", state="OK"}', values: 1x400}
      - {series: 'queueledger_budget_state{budget="near", state="Warning"}', values: 1x400}
      - {series: 'queueledger_budget_state{budget="over", state="Exhausted"}', values: 1x400}
      - {series: 'queueledger_budget_state{budget="typo", state="Unknown"}', values: 1x400}
      - {series: 'queueledger_budget_forecast{budget="near"}', values: 2x400}
      - {series: 'queueledger_budget_used{budget="near"}', values: 0.9x400}
      - {series: 'queueledger_budget_forecast{budget="over"}', values: 2x400}
      - {series: 'queueledger_budget_used{budget="over"}', values: 1x400}
      - {series: 'queueledger_budget_alerts_undelivered{receiver="dead"}', values: 1x400}
      - {series: 'queueledger_budget_alerts_undelivered{receiver="live"}', values: 0x400}
    promql_expr_test:
      - expr: >-
          count by (alertname, budget, receiver)
          (ALERTS{alertname=~"QueueledgerBudget.*", alertstate="firing"})
        eval_time: 390m
        exp_samples:
          - {labels: '{alertname="QueueledgerBudgetThresholdReached", budget="near"}', value: 1}
          - {labels: '{alertname="QueueledgerBudgetForecastOver", budget="near"}', value: 1}
          - {labels: '{alertname="QueueledgerBudgetExhausted", budget="over"}', value: 1}
          - {labels: '{alertname="QueueledgerBudgetUnknown", budget="typo"}', value: 1}
          - {labels: '{alertname="QueueledgerBudgetAlertsUndelivered", receiver="dead"}', value: 1}
