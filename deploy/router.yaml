# vllm-router, which watches for replicas and sends each request to the one that holds its prefix.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tokenmill-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tokenmill-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tokenmill-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tokenmill-router}
subjects:
  - {kind: ServiceAccount, name: tokenmill-router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: tokenmill-router}
  template:
    metadata:
      labels: {app: tokenmill-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: tokenmill-router
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: tokenmill-router:0.1.0
          args:
            - --host=0.0.0.0
            - --port=8080
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8080
            - --selector=app=tokenmill
            - --policy=cache_aware
            # After a long reply, the first prompt is a small part of the second.
            - --cache-threshold=0.1
            # The default suits batches of hundreds.
            - --balance-abs-threshold=4
            # A retry can go to the same dead replica, so that must be ruled out before the retries are spent.
            - --cb-failure-threshold=3
            - --cb-timeout-duration-secs=15
            - --retry-max-retries=10
            - --health-check-interval-secs=5
            - --max-payload-size=16777216
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 29000}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          # Its /health fails when any one replica does.
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill-router
spec:
  selector: {app: tokenmill-router}
  # Each router knows only the prefixes that it has passed on.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenmill-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenmill-router}
