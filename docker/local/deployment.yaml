# A job on the local engine. Change the names, the image and the role; see docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders
data:
  application.conf: |
    source {
      file { format = csv, path = "s3://my-bucket/orders/" }
      schema = [
        { name: order_id, type: bigint }
        { name: amount, type: decimal(12,2) }
        { name: ordered_at, type: timestamp }
      ]
    }
    destination {
      schema = sales, table = orders, partitions = ["day(ordered_at)"]
      location = "s3://my-lake/orders"
      warehouse = "/data/warehouse"  # For the embedded catalog.
    }
    engine = local
    processing_time = 10s
    metrics.port = 9464
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/icefeed
automountServiceAccountToken: false
---
# The embedded catalog is an SQLite file. Give it a block device, not a network file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orders
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  # Only one node can mount the catalog, so the old pod must end before the new one starts.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: icefeed, app.kubernetes.io/instance: orders }
  template:
    metadata:
      labels: { app.kubernetes.io/name: icefeed, app.kubernetes.io/instance: orders }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: orders
      # After SIGTERM, the job finishes its batch.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: icefeed
          image: icefeed-local:0.3.0.dev0
          env:
            - { name: LOG_FORMAT, value: json }
          ports:
            - { name: metrics, containerPort: 9464 }
          resources:
            # One worker starts for each core of the limit. Give each 1 GB, and the driver 1 GB.
            requests: { cpu: "2", memory: 3Gi, ephemeral-storage: 20Gi }
            limits: { cpu: "2", memory: 3Gi }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          # So that `kubectl describe pod` shows why the job has stopped.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/configs, readOnly: true }
            - { name: catalog, mountPath: /data }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: orders } }
        - { name: catalog, persistentVolumeClaim: { claimName: orders } }
        - { name: scratch, emptyDir: {} }
