apiVersion: apps/v1
kind: Deployment
metadata: { name: farm-worker, namespace: farm }
spec:
  template:
    spec:
      containers:
        - name: worker
          command: [farm, worker, --gpus, all]
          resources:
            requests: { cpu: "16", memory: 256Gi, ephemeral-storage: 80Gi } # what 4 pods of one GPU would ask for
            limits: { nvidia.com/gpu: 4 }
          volumeMounts: [{ name: shared-memory, mountPath: /dev/shm }]
      # NCCL passes data between GPUs through /dev/shm, of which a container otherwise gets 64 MB.
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
