# Replicas of one model, each on a GPU of its own. See docs/guide/docker.md.
# Set the image and the model below, and make the Secret that all replicas share:
#   kubectl create secret generic kodkod-keys --from-file=api_tokens.yml
apiVersion: apps/v1
kind: StatefulSet # so that each replica keeps its downloads and compiled kernels, and an update needs no spare GPU
metadata:
  name: kodkod
spec:
  replicas: 2
  serviceName: kodkod-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: kodkod }
  template:
    metadata:
      labels: { app.kubernetes.io/name: kodkod }
    spec:
      terminationGracePeriodSeconds: 60 # preStop, the drain, and time to stop the engine
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: kodkod
          image: registry.example.com/kodkod:latest
          env:
            - { name: TABBY_MODEL_MODEL_NAME, value: HuggingFaceTB/SmolLM2-360M-Instruct }
            - { name: TABBY_NETWORK_DRAIN_SECONDS, value: "30" }
            - { name: TABBY_LOGGING_LOG_FORMAT, value: json }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: kodkod-keys, key: HF_TOKEN, optional: true }
            - name: OMP_NUM_THREADS # torch would start a thread for each of the node's cores
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
            - { name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64 } # where GKE mounts the driver
          ports:
            - { name: http, containerPort: 5000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
          startupProbe: # an hour to download, load and compile
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe: # passes while the server restarts a failed engine itself
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop: # requests keep arriving until every node has dropped this pod from the Service
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: keys, mountPath: /data/api_tokens.yml, subPath: api_tokens.yml, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: keys
          secret:
            secretName: kodkod-keys
            defaultMode: 0440
            items: [{ key: api_tokens.yml, path: api_tokens.yml }]
        - name: shm # for NCCL
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: kodkod
spec:
  selector: { app.kubernetes.io/name: kodkod }
  sessionAffinity: ClientIP # a chat's earlier turns are in one replica's cache
  ports:
    - { name: http, port: 5000, targetPort: http }
---
apiVersion: v1
kind: Service # a name for each replica, such as kodkod-0.kodkod-replicas, for metrics and the admin routes
metadata:
  name: kodkod-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: kodkod }
  ports:
    - { name: http, port: 5000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kodkod
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: kodkod }
