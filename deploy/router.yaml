# vllm-router, which watches for replicas and sends each request to the one that holds its prefix.
#
# Its admin routes, such as /add_worker, ask for no key, and could divert every client's prompts and key. So it listens only
# on its pod's loopback interface, behind nginx.
#
# It also parses each body and writes it out again, which drops some fields and changes others. So nginx gives it only the
# requests that it is known to carry intact, and passes all others, byte for byte, to the Service of replicas.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenmill-router
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    pcre_jit on;
    events { worker_connections 4096; }
    http {
      access_log off;
      client_body_temp_path /tmp/body;
      proxy_temp_path /tmp/proxy;
      fastcgi_temp_path /tmp/fastcgi;
      uwsgi_temp_path /tmp/uwsgi;
      scgi_temp_path /tmp/scgi;

      upstream router { server 127.0.0.1:8081; }
      # Each line is one attempt, for which the Service picks a replica.
      upstream replicas {
        server tokenmill:80 max_fails=0;
        server tokenmill:80 max_fails=0;
        server tokenmill:80 max_fails=0;
      }

      # The expression lists the JSON that vllm-router 0.1.17 carries intact. Check it again for any other version.
      # A request with an Origin never matches, because the router replaces the Host that the server compares it with.
      map $http_origin$request_body $backend {
        default replicas;
        '~(*LIMIT_RECURSION=2000)(?x)
          \A (?&object) (?:
              "messages" (?&array) (?&message)*+ (?&end)
            | "tools" (?&array) (?&tool)*+ (?&end)
            | "tool_choice" (?: (?&string) | (?&object) (?&is_function) "function" (?&object) "name" (?&string) (?&end){2} )
            | "reasoning_effort" (?&string)
            | "response_format" (?&object) (?: "type" (?&string) | "json_schema" (?&value) )++ (?&end)
            | "(?: model | prompt | stream | stream_options | max_tokens | max_completion_tokens | stop | ignore_eos | n | seed
                | temperature | top_k | top_p | min_p | (?: presence | frequency | repetition | repeat ) _penalty | logit_bias
                | logprobs | top_logprobs | parallel_tool_calls | chat_template_kwargs | cache_salt
                | user | store | metadata )" (?&value)
          )++ (?&end) \z

          (?(DEFINE)
            (?<message> (?&object) (?:
                (?= (?&member)*? "content" )
                (?: "role" (?&colon) "(?:system|developer|user)" (?&comma) | (?&content) | "name" (?&string) )++ (?&end)
              | (?: "role" (?&colon) "assistant" (?&comma) | (?&content) | "(?:name|reasoning_content)" (?&string)
                  | "tool_calls" (?&array) (?&call)*+ (?&end) | (?&string) (?&colon) null (?&comma) )++ (?&end)
              | (?= (?&member)*? "content" ) (?= (?&member)*? "tool_call_id" )
                (?: "role" (?&colon) "tool" (?&comma) | (?&content) | "tool_call_id" (?&string) )++ (?&end) ) )
            (?<content> "content" (?: (?&string) | (?&array) (?&text_part)*+ (?&end) ) )
            (?<text_part> (?&object) (?: "type" (?&colon) "text" (?&comma) | "text" (?&string) ){2} (?&end) )
            (?<call> (?&object) (?: "id" (?&string) | (?&is_function)
              | "function" (?&object) (?: "(?:name|arguments)" (?&string) ){2} (?&end) ){3} (?&end) )
            # Templates print a tool with its keys in their order, and the router puts them in this one.
            (?<tool> (?&object) (?&is_function) "function"
              (?&object) "name" (?&string) (?: "description" (?&string) )? "parameters" (?&value) (?&end){2} )
            (?<is_function> "type" (?&colon) "function" (?&comma) )

            (?<member> (?&string) (?&value) )
            (?<value> (?> (?&string) | (?&colon) (?: (?&number) | true | false | null ) (?&comma)
              | (?&object) (?&member)*+ (?&end) | (?&array) (?&value)*+ (?&end) ) )
            # A longer number may come out rounded.
            (?<number> -? [\d.]{1,15}+ (?! [\d.eE] ) )
            (?<string> (?&colon) " [^"\x5c]*+ (?: \x5c (?&escape) [^"\x5c]*+ )*+ " (?&comma) )
            # The router refuses half of a surrogate pair.
            (?<escape> (?i: ud[89ab]\w\w \x5c ud[c-f] | (?! ud[89a-f] ) . ) )
            # Punctuation is only skipped, since the router refuses what is not JSON.
            (?<object> (?&colon) \{ \s*+ ) (?<array> (?&colon) \[ \s*+ ) (?<end> [\]}] (?&comma) )
            (?<colon> [\s:]*+ ) (?<comma> [\s,]*+ )
          )' router;
      }

      # The router would make up an id of its own, and tell it to the client but not to the replica.
      map $http_x_request_id $id {
        "" $request_id;
        default $http_x_request_id;
      }

      server {
        listen 8080;
        proxy_http_version 1.1;
        proxy_set_header Host $http_host;
        proxy_set_header X-Request-ID $id;
        proxy_buffering off;
        proxy_connect_timeout 5s;
        proxy_read_timeout 1h;
        # Any request may be sent again: at worst, a response is stored twice.
        proxy_next_upstream error timeout http_429 http_503 non_idempotent;

        location ~ ^/v1/(chat/)?completions\z {
          client_max_body_size 16m;
          # A larger body is not in $request_body, so it goes to the replicas.
          client_body_buffer_size 512k;
          # This has nginx read the body before it looks up $backend.
          mirror /read_body;
          # $uri is the path that was matched above, with any dots resolved.
          proxy_pass http://$backend$uri;
          # The router refuses some requests that the server takes, and explains no mistake in OpenAI's form.
          proxy_intercept_errors on;
          error_page 415 422 = @replicas;
        }
        location = /read_body {
          internal;
          client_max_body_size 0;
          return 204;
        }
        location @replicas {
          client_max_body_size 16m;
          proxy_pass http://replicas;
        }
        location ~ ^/(readiness|liveness)\z {
          proxy_pass http://router$uri;
        }
        location / {
          # The server applies its own limits as the body arrives.
          client_max_body_size 0;
          proxy_request_buffering off;
          proxy_pass http://replicas;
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
            limits: {memory: 1Gi}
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
