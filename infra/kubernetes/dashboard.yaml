# The dashboard has no login, so it listens only inside its pod:
#   kubectl port-forward --namespace chunkline deployment/chunkline-dashboard 8080
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chunkline-dashboard
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: chunkline-dashboard }
  template:
    metadata:
      labels: { app.kubernetes.io/name: chunkline-dashboard }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dashboard
          image: chunkline
          command: [chunkline, ui, --listen, "127.0.0.1:8080"]
          envFrom:
            - secretRef: { name: chunkline-dashboard }
          volumeMounts:
            - { name: ca, mountPath: /etc/chunkline/ca, readOnly: true }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: ca, configMap: { name: chunkline-ca, optional: true } }
