# Answers input.jsonl in shards. It needs a ReadWriteMany claim named tokenmill-batch that holds that file.
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenmill-batch
spec:
  completionMode: Indexed
  # The same number must end --shard.
  completions: 8
  parallelism: 8
  # A pod that is replaced goes on where the last one stopped, once that has let go of its output.
  backoffLimitPerIndex: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # A wrong option would be wrong again.
      - action: FailJob
        onExitCodes: {containerName: tokenmill, operator: In, values: [2]}
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels: {app: tokenmill-batch}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tokenmill
          image: tokenmill:0.1.0
          workingDir: /work
          args:
            - batch
            - input.jsonl
            - --output=output-$(JOB_COMPLETION_INDEX).jsonl
            - --shard=$(JOB_COMPLETION_INDEX)/8
            - --model=HuggingFaceTB/SmolLM2-360M-Instruct
            - --quant=q8
            - --threads=2
          envFrom:
            - secretRef: {name: tokenmill, optional: true}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: models, mountPath: /models}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: tokenmill-batch}
        - {name: models, emptyDir: {}}
