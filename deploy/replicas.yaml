# Whole copies of one model, which share nothing. docs/scaling.md explains the numbers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: {app: tokenmill}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: tokenmill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set TOKENMILL_ variables for the Services, and `serve` reads its options from such names.
      enableServiceLinks: false
      # SIGTERM finishes the running and queued replies. This is how long they get, with the pause before it.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: tokenmill}
      containers:
        - name: tokenmill
          image: tokenmill:0.1.0
          args:
            - serve
            - --host=0.0.0.0
            - --port=8080
            - --model=HuggingFaceTB/SmolLM2-360M-Instruct
            - --quant=q8
            - --threads=2
            - --parallel=8
            # A short queue drains soon, and its 429 has the router try again.
            - --queue=32
            - --cache-memory=2G
          env:
            - name: TOKENMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenmill, key: TOKENMILL_API_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          # /health is 503 until the model is downloaded and loaded, which may take 15 minutes. The other probes wait for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # /health is also 503 once a model's file has changed, which only a restart mends.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # The port stays open until the Service and the routers have heard that the pod is going.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
# The routers send here what vllm-router would not carry intact.
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
spec:
  selector: {app: tokenmill}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# One reply already keeps every core busy, so the load shows in the number of requests and not in the CPU's use.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenmill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenmill}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_running"}
        target: {type: AverageValue, averageValue: "5"}
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    # A replica that goes takes its cached conversations with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenmill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenmill}
