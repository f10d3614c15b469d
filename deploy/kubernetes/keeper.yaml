apiVersion: apps/v1
kind: Deployment
metadata: { name: farm-keeper }
spec:
  replicas: 1
  selector: { matchLabels: { app: farm-keeper } }
  template:
    metadata: { labels: { app: farm-keeper } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Migrations take a lock, and do nothing the second time. A new release's other roles restart until they are done.
      initContainers:
        - name: migrate
          image: farm-server
          command: [farm, migrate]
          envFrom: [{ secretRef: { name: farm } }]
      containers:
        - name: keeper
          image: farm-server
          command: [farm, keeper]
          envFrom: [{ secretRef: { name: farm } }]
          env: [{ name: FARM_ALIVE_FILE, value: /tmp/farm-alive }]
          readinessProbe:
            exec: { command: [sh, -c, 'test -n "$(find "$FARM_ALIVE_FILE" -mmin -1)"'] }
            timeoutSeconds: 5
          resources: { requests: { cpu: 200m, memory: 256Mi } }
