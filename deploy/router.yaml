# vllm-router, which watches for replicas and sends each request to the one that holds its prefix.
#
# Its admin routes, such as /add_worker, ask for no key, and could divert every client's prompts and key. So it listens only
# on its pod's loopback interface, and nginx passes on the routes that clients and probes need.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenmill-router
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    events { worker_connections 4096; }
    http {
      access_log off;
      client_body_temp_path /tmp/body;
      proxy_temp_path /tmp/proxy;
      fastcgi_temp_path /tmp/fastcgi;
      uwsgi_temp_path /tmp/uwsgi;
      scgi_temp_path /tmp/scgi;
      server {
        listen 8080;
        client_max_body_size 16m;
        location ~ ^/(v1/(chat/completions|completions|embeddings|models)|readiness|liveness)\z {
          # $uri is the path that was matched above, with any dots resolved.
          proxy_pass http://127.0.0.1:8081$uri;
          proxy_http_version 1.1;
          proxy_buffering off;
          proxy_request_buffering off;
          proxy_read_timeout 1h;
        }
        location / {
          return 404 "The router does not carry this route. Use the Service tokenmill.\n";
        }
      }
    }
---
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
      volumes:
        - {name: config, configMap: {name: tokenmill-router}}
        - {name: scratch, emptyDir: {}}
      initContainers:
        # As a sidecar, it is stopped only after the router has finished its requests.
        - name: nginx
          image: tokenmill-router:0.1.0
          restartPolicy: Always
          command: [nginx, -e, stderr, -c, /config/nginx.conf]
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: scratch, mountPath: /tmp}
      containers:
        - name: router
          image: tokenmill-router:0.1.0
          args:
            - --host=127.0.0.1
            - --port=8081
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
            - {name: metrics, containerPort: 29000}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          # Its /health fails when any one replica does.
          readinessProbe:
            httpGet: {path: /readiness, port: 8080}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: 8080}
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
    - {name: http, port: 80, targetPort: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenmill-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenmill-router}
