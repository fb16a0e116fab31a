apiVersion: apps/v1
kind: Deployment
metadata:
  name: chunkline-consumer
spec:
  # No `replicas`: each apply would override the autoscaler's value.
  selector:
    matchLabels: { app.kubernetes.io/name: chunkline-consumer }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: chunkline-consumer }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # Longer than CHUNKLINE_DRAIN_TIMEOUT.
      terminationGracePeriodSeconds: 70
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: consumer
          image: chunkline
          command: [chunkline-consumer]
          envFrom:
            - secretRef: { name: chunkline-consumer }
          env:
            - { name: CHUNKLINE_LISTEN, value: "0.0.0.0:9464" }
            - { name: CHUNKLINE_LOG_FORMAT, value: json }
          ports:
            - { name: health, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: health }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            timeoutSeconds: 5
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
            - { name: ca, mountPath: /etc/chunkline/ca, readOnly: true }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        # For commands, which may need temporary files.
        - { name: scratch, emptyDir: {} }
        - { name: ca, configMap: { name: chunkline-ca, optional: true } }
