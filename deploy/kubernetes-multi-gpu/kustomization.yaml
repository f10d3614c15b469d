# kubectl apply -k deploy/kubernetes-multi-gpu, in place of deploy/kubernetes.
# Each worker pod has four GPUs, so that idle ones can help with a job. For another number, change `targetValue`
# here and the resources in worker.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - path: worker.yaml
  # The farm asks for workers, and a pod has one for each GPU.
  - target: { kind: ScaledObject, name: farm-worker }
    patch: |
      - { op: replace, path: /spec/triggers/0/metadata/targetValue, value: "4" }
