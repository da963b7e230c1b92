# Set the image, the model and the storage class, then: kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: strata
spec:
  serviceName: strata
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: strata}
  template:
    metadata:
      labels: {app.kubernetes.io/name: strata}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # A service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        # The default would visit every cache file at every start, and open it to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: strata
          image: registry.example.com/strata-vllm:0.1.0
          args: [Qwen/Qwen3-8B]
          env:
            - {name: STRATA_DRAM_SIZE, value: 64GiB}
            # Some storage classes report the whole drive, not the claim, as free.
            - {name: STRATA_DISK_SIZE, value: 800GiB}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Pinned DRAM counts against the limit and is never swapped or reclaimed.
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        storageClassName: local-nvme
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
---
apiVersion: v1
kind: Service
metadata:
  name: strata
spec:
  selector: {app.kubernetes.io/name: strata}
  ports:
    - {name: http, port: 8000, targetPort: http}
