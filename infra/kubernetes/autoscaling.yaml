apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chunkline-consumer
spec:
  scaleTargetRef: { name: chunkline-consumer }
  # 0 also works, but each run then has a cold start.
  minReplicaCount: 1
  # Limited by the database's commit rate and connection count.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          # Until its first lease, a step that calls an API is indistinguishable from any other.
          stabilizationWindowSeconds: 30
          policies: [{ type: Percent, value: 100, periodSeconds: 30 }]
  triggers:
    - type: postgresql
      authenticationRef: { name: chunkline-ledger }
      metadata:
        # The query returns the number of replicas that the live runs can use.
        targetQueryValue: "1"
        query: |
          SELECT coalesce(sum(CASE
              -- No replica serves this run yet. If one replica cannot, identical replicas cannot either.
              WHEN NOT EXISTS (SELECT FROM chunkline_consumers c WHERE c.run = r.run AND serves = 1
                               AND to_timestamp(seen_at / 1e6) > now() - interval '10 seconds') THEN 1
              -- An API's limit is shared by all replicas.
              WHEN EXISTS (SELECT FROM chunkline_leases l
                           WHERE (l.run, l.step) = (r.run, r.step) AND calls_api = 1) THEN 1
              -- A replica processes at least two chunks concurrently.
              ELSE greatest(1, ceil((s.chunks - (
                  SELECT count(*) FROM chunkline_completions c WHERE (c.run, c.step) = (r.run, r.step))) / 2.0))
          END), 0)::bigint
          FROM chunkline_runs r JOIN chunkline_steps s USING (run, step)
          WHERE r.status = 'running' AND to_timestamp(r.heartbeat_at / 1e6) > now() - interval '1 minute'
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: chunkline-ledger
spec:
  secretTargetRef:
    - { parameter: connection, name: chunkline-dashboard, key: CHUNKLINE_DATABASE_URL }
