apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: { name: farm-queue }
spec:
  secretTargetRef: [{ parameter: token, name: farm-autoscaler, key: key }]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: farm-worker }
spec:
  scaleTargetRef: { name: farm-worker }
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: { scaleDown: { stabilizationWindowSeconds: 600 } }
  triggers:
    # With an average of 1 a pod, the number of replicas is the number that the farm asks for.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://farm-api.farm.svc:8700/v1/queue
        valueLocation: wanted_workers
        targetValue: "1"
        authMode: bearer
      authenticationRef: { name: farm-queue }
