# Needs three secrets, and servers of your own; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: chunkline

resources:
  - consumer.yaml
  - producer.yaml
  - dashboard.yaml
  # Needs KEDA. Without it, remove this line and give the consumer a number of replicas.
  - autoscaling.yaml

images:
  - name: chunkline
    newName: registry.example.com/chunkline
    newTag: 0.1.0

configMapGenerator:
  - name: chunkline-jobs
    files: [copy.toml]
