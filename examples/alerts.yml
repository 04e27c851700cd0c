# Alerts for Prometheus, to start from. docs/observing.md describes the metrics.
#
# They assume that every agent is scraped with `honor_labels: true`, so that `job` is drover's job.
groups:
  - name: drover-servers
    rules:
      - alert: DroverNoLeader
        expr: max(drover_server_is_leader) == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: The cluster has no leader, so nothing can be changed or replaced.
      - alert: DroverServerMissing
        expr: sum(drover_server_has_leader) < max(drover_raft_voters)
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A server is down or cut off. `drover server members` says which.
      - alert: DroverLeaderKeepsChanging
        expr: max(changes(drover_raft_term[15m])) > 3
        labels: { severity: ticket }
        annotations:
          summary: There were more than three elections in a quarter of an hour.
      - alert: DroverServerDiskFull
        expr: drover_server_disk_full == 1
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.host }} has no disk space for its Raft log."
      - alert: DroverAuditFailing
        expr: drover_audit_failing == 1
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.host }} cannot write its audit trail."

  - name: drover-work
    rules:
      - alert: DroverWorkWaits
        expr: sum by (namespace, job, reason) (drover_waiting_copies{reason!~"after|max_concurrent"}) > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.job }} waits ({{ $labels.reason }}). `drover why {{ $labels.job }}` says more."
      - alert: DroverAllocationsFail
        expr: delta(sum by (namespace, job) (nomad_nomad_job_summary_failed)[15m:]) > 2
        labels: { severity: ticket }
        annotations:
          summary: "Allocations of {{ $labels.job }} keep failing."
      - alert: DroverRolloutFailed
        expr: drover_job_deployment{status="failed"} == 1
        labels: { severity: ticket }
        annotations:
          summary: "The latest rollout of {{ $labels.job }} has failed."
      - alert: DroverServiceDown
        expr: sum by (namespace, service) (drover_service_instances{healthy="true"}) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "No instance of {{ $labels.service }} passes its checks."

  - name: drover-nodes
    rules:
      - alert: DroverNodesDown
        expr: sum by (datacenter) (drover_nodes{status="down"}) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} nodes are down in {{ $labels.datacenter }}."
      - alert: DroverNodeDiskFilling
        expr: nomad_client_host_disk_used_percent > 90
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The allocations' disk on {{ $labels.host }} is over 90% full."
