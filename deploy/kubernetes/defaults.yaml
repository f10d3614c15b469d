# Settings that suit a cluster. The secret `farm` comes later in `envFrom`, so it overrides them.
apiVersion: v1
kind: ConfigMap
metadata: { name: farm-defaults }
data:
  # Left unset, it follows the workers' GPUs, and a new cluster has no workers yet.
  FARM_DEFAULT_MODEL: wan2.2-5b
