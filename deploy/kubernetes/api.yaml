apiVersion: apps/v1
kind: Deployment
metadata: { name: farm-api }
spec:
  replicas: 2
  selector: { matchLabels: { app: farm-api } }
  strategy: { rollingUpdate: { maxUnavailable: 0 } }
  template:
    metadata: { labels: { app: farm-api } }
    spec:
      # Kubernetes would set FARM_API_PORT and the like for each Service, among the farm's own settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: api
          image: farm-server
          command: [farm, api]
          envFrom: [{ configMapRef: { name: farm-defaults } }, { secretRef: { name: farm } }]
          env: [{ name: FARM_HOST, value: 0.0.0.0 }]
          ports: [{ name: http, containerPort: 8700 }]
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          # Until the Service has stopped sending it requests.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          resources: { requests: { cpu: 500m, memory: 512Mi } }
---
apiVersion: v1
kind: Service
metadata: { name: farm-api }
spec:
  selector: { app: farm-api }
  ports: [{ name: http, port: 8700, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: farm-api }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: farm-api } }
