# Needs the dask-kubernetes operator, the image from ../Dockerfile in a registry, and a Secret
# dmapdist-s3 with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dmapdist
spec:
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: registry.example.org/dmapdist:latest
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 4GiB, --no-dashboard]
          envFrom:
            - secretRef: {name: dmapdist-s3}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: registry.example.org/dmapdist:latest
          args: [dask, scheduler, --no-dashboard]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 2Gi}
    service:
      type: ClusterIP  # never NodePort or LoadBalancer: whoever reaches a scheduler can run code on it
      selector:
        dask.org/cluster-name: dmapdist
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
---
# Only the cluster's own pods, the job and the operator may connect. The network plugin must enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dmapdist
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dmapdist}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: dmapdist}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: dmapdist-job}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
