# kubectl apply -k deploy/kubernetes. docs/deployment.md says what must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: farm
resources: [defaults.yaml, api.yaml, keeper.yaml, worker.yaml, autoscaler.yaml]
# Set these to where you pushed the Dockerfile's two targets.
images:
  - { name: farm-server, newName: farm-server, newTag: "0.2.0" }
  - { name: farm-worker, newName: farm-worker, newTag: "0.2.0" }
