# Prometheus rules for a sunfed fleet. They expect the coordinator to be scraped as the job "sunfed".
groups:
  - name: sunfed
    rules:
      - alert: CoordinatorDown
        expr: up{job="sunfed"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer.

      - alert: CoordinatorHeldUp
        expr: sunfed_held_up == 1
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The coordinator's jobs keep failing, or its disk is full. `sunfed status` says why.

      # The coordinator has already waited: an hour, or three days if the weather may be the cause.
      - alert: LearningStalled
        expr: sunfed_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: The fleet cannot learn. `sunfed status` says why, and what would help.

      # A node that said it would sleep is not silent until it is late in waking.
      - alert: NodeSilent
        expr: sunfed_node_state{state="silent"} == 1
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has missed its reports."

      - alert: NodeRefused
        expr: sunfed_node_state{state="refused"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator refuses {{ $labels.node }}. `sunfed status` says why."

      - alert: NodeOutdated
        expr: sunfed_node_state{state="outdated"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} runs a release that is too old to take part. Upgrade sunfed on it."

      - alert: NodeLeftOut
        expr: sunfed_node_fault and on (instance, node) sunfed_node_left_out == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is left out as faulty, as {{ $labels.reason }}."

      - alert: BatteryLow
        expr: sunfed_node_stored_joules / sunfed_node_capacity_joules < 0.1
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has {{ $value | humanizePercentage }} of its battery left."

      - alert: BatteryUnknown
        expr: sunfed_node_mains == 0 unless sunfed_node_stored_joules
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot read its battery, so it does not learn."

      - alert: DataAllowanceNearlySpent
        expr: sunfed_node_month_used_bytes / sunfed_node_month_allowed_bytes > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has used {{ $value | humanizePercentage }} of its month's data."

      - alert: AccuracyFell
        expr: max_over_time(sunfed_validation_accuracy_ratio[7d]) - sunfed_validation_accuracy_ratio > 0.05
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Validation accuracy is more than five points below the week's best.
