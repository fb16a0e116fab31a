# Define one CronJob for each job.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: chunkline-copy
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      # A crash and exit code 2, which covers an unreachable server, are retried for about ten minutes.
      backoffLimit: 6
      podFailurePolicy:
        rules:
          # An evicted producer pauses its run, and the next pod resumes it.
          - action: Ignore
            onPodConditions: [{ type: DisruptionTarget, status: "True" }]
          # Exit codes 1 (failed), 3 (completed with failed items) and 4 (paused). A retry would fix nothing, and would
          # undo `chunkline pause`.
          - action: FailJob
            onExitCodes: { containerName: producer, operator: In, values: [1, 3, 4] }
      template:
        metadata:
          labels: { app.kubernetes.io/name: chunkline-producer }
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: producer
              image: chunkline
              # Each pod of a Job has the same key, so a retry resumes the run, or exits 0 if it is completed.
              command: [chunkline, run, /jobs/copy.toml, --run-key, $(JOB_NAME), --timeout, 12h, --json]
              envFrom:
                - secretRef: { name: chunkline-producer }
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/job-name']" }
                - { name: CHUNKLINE_LOG_FORMAT, value: json }
              volumeMounts:
                - { name: jobs, mountPath: /jobs, readOnly: true }
                - { name: scratch, mountPath: /tmp }
                - { name: ca, mountPath: /etc/chunkline/ca, readOnly: true }
              resources:
                requests: { cpu: 500m, memory: 256Mi }
                limits: { memory: 1Gi }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
          volumes:
            - { name: jobs, configMap: { name: chunkline-jobs } }
            - { name: scratch, emptyDir: {} }
            - { name: ca, configMap: { name: chunkline-ca, optional: true } }
