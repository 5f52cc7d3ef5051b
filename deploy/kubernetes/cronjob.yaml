apiVersion: v1
kind: ConfigMap
metadata:
  name: dmapdist-job
data:
  job.toml: |
    input = "s3://my-bucket/points.zarr"
    output = "s3://my-bucket/modes"
    keep = 7

    [cluster]
    scheduler = "tcp://dmapdist-scheduler:8786"
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dmapdist-refresh
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6
      podFailurePolicy:  # 75 and kills are retried, and resume; these codes would only repeat
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3, 65, 70]}
      template:
        metadata:
          labels: {app.kubernetes.io/name: dmapdist-job}
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 30
          automountServiceAccountToken: false
          containers:
            - name: job
              image: registry.example.org/dmapdist:latest
              args: [dmapdist, refresh, --config, /job/job.toml, --json]
              envFrom:
                - secretRef: {name: dmapdist-s3}
              resources:
                requests: {cpu: 500m, memory: 2Gi}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
          volumes:
            - name: job
              configMap: {name: dmapdist-job}
