# KEDA sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata: { name: farm-worker }
spec:
  selector: { matchLabels: { app: farm-worker } }
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy: { rollingUpdate: { maxSurge: 0, maxUnavailable: 25% } }
  template:
    metadata: { labels: { app: farm-worker } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # SIGTERM drains: the call or decode in flight ends, the journal is stored, and the job goes back to the queue.
      terminationGracePeriodSeconds: 120
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      securityContext: { fsGroup: 1000 } # the image's user, who must write to the cache
      containers:
        - name: worker
          image: farm-worker
          command: [farm, worker]
          envFrom: [{ secretRef: { name: farm-worker } }]
          env:
            - { name: FARM_DEVICE, value: cuda }
            - { name: FARM_ALIVE_FILE, value: /tmp/farm-alive }
          # No liveness probe: a worker restarts its own engine, and rides out a database outage with its renders intact.
          readinessProbe:
            exec: { command: [sh, -c, 'test -n "$(find "$FARM_ALIVE_FILE" -mmin -1)"'] }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "4", memory: 64Gi, ephemeral-storage: 20Gi } # the last is for jobs' scratch files
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: cache, mountPath: /home/farm/.cache }]
      # Weights and compiled kernels. Each pod has its own, since compiled kernels are code that the worker runs.
      volumes:
        - name: cache
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources: { requests: { storage: 300Gi } }
