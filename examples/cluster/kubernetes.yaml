# Eight hosts train, and a ninth waits as a spare. Not run on a real Kubernetes cluster.
#
# It needs an etcd that the pods can reach, and an image with closeranks and the script. The pods need no names
# or indexes: the first eight to arrive take the seats. When one is lost the spare takes its place, and the pod
# that Kubernetes starts for it becomes the next spare.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 9  # Without `completions`, no new pod starts once one has succeeded.
  backoffLimit: 20
  template:
    metadata:
      labels:
        app: train
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # For a checkpoint after SIGTERM.
      affinity:
        podAntiAffinity:  # A mirror is of no use on the machine that it mirrors.
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: train
      containers:
        - name: agent
          image: registry.example.com/train:1
          command:
            - closeranks
            - run
            - --nnodes=8
            - --nproc-per-node=8
            - --spares=1
            - --rdzv-backend=etcd
            - --rdzv-endpoint=etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379
            - --rdzv-id=$(JOB_UID)
            - --local-addr=$(POD_IP)
            - --run-dir=/work/runs/$(JOB_UID)
            - train.py
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim:
            claimName: work
        - name: shared-memory
          emptyDir:
            medium: Memory
