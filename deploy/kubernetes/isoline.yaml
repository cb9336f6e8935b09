# isoline as the model servers of an llm-d InferencePool. These manifests are checked against
# Kubernetes' schemas, and have never been run on a cluster. See docs/fleets.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: isoline
spec:
  replicas: 4
  selector:
    matchLabels: {app: isoline}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app: isoline
        llm-d.ai/inferenceServing: "true"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The wait before SIGTERM, then --shutdown-timeout, then time to write the cache.
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        # Otherwise each mount would open the cache's private folder to the group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: isoline
          image: isoline:latest  # Build it from the Dockerfile, and push it to your registry.
          args:
            - Qwen/Qwen3-8B
            - --quantization=int8
            - --block-size=64
            - --shutdown-timeout=120
            - --kv-cache-dir=/kv-cache
            - --kv-cache-dir-size=400G
            - '--logging-config={"formatter": "json"}'
            - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://isoline-epp:5557", "topic": "kv@$(POD_IP):8000@Qwen/Qwen3-8B"}'
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "16", memory: 48Gi}
            limits: {cpu: "16", memory: 48Gi}
          # The port answers once the model is downloaded, loaded and self-checked.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # For the router to learn that the pod is going.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kv-cache, mountPath: /kv-cache}
            - {name: downloads, mountPath: /home/isoline/.cache}
      volumes:
        - name: kv-cache
          persistentVolumeClaim: {claimName: isoline-kv-cache}
        - name: downloads
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: isoline-kv-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: isoline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: isoline}
