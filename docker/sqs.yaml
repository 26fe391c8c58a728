# A job that reads a queue. Change the names, the image and the role; see docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders
data:
  application.conf: |
    source {
      file.format = csv
      queue {
        URL = "https://sqs.eu-central-1.amazonaws.com/123456789012/orders"
        include = ["s3://my-bucket/orders/"]
        backfill.path = "s3://my-bucket/orders/"
      }
      schema = [
        { name: order_id, type: bigint }
        { name: amount, type: decimal(12,2) }
        { name: ordered_at, type: timestamp }
      ]
    }
    destination { schema = sales, table = orders, partitions = ["day(ordered_at)"] }
    processing_time = 10s
    metrics.port = 9464
    # Here and not in sparkConf, so that `icefeed status` and the like find the catalog too.
    spark {
      sql.catalog.lake = org.apache.iceberg.spark.SparkCatalog
      sql.catalog.lake { type = glue, warehouse = "s3://my-lake/warehouse" }
    }
---
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: orders
spec:
  type: Python
  pythonVersion: "3"
  mode: cluster
  image: icefeed:0.3.0.dev0
  sparkVersion: "4.1.4"
  mainApplicationFile: local:///app/driver.py
  restartPolicy:
    type: Always
    onFailureRetryInterval: 10
    onSubmissionFailureRetryInterval: 20
  sparkConf:
    spark.log.structuredLogging.enabled: "true"
  driver:
    serviceAccount: icefeed
    cores: 1
    memory: 2g
    # For Python, which holds the ledger's index.
    memoryOverhead: 1536m
    configMaps:
      - { name: orders, path: /etc/configs }
    env:
      - { name: LOG_FORMAT, value: json }
    annotations:
      prometheus.io/scrape: "true"
      prometheus.io/port: "9464"
    ports:
      - { name: metrics, containerPort: 9464, protocol: TCP }
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: { drop: [ALL] }
    terminationGracePeriodSeconds: 120
    lifecycle:
      preStop:
        exec:
          command: [/app/stop]
    template:
      spec:
        containers:
          - name: spark-kubernetes-driver
            startupProbe:
              httpGet: { path: /healthz, port: 9464 }
              periodSeconds: 5
              failureThreshold: 60
            livenessProbe:
              httpGet: { path: /healthz, port: 9464 }
              periodSeconds: 30
              timeoutSeconds: 10
              failureThreshold: 4
  executor:
    # Executors read the files themselves, so they need the role too.
    serviceAccount: icefeed
    instances: 2
    cores: 2
    memory: 1g
    # For the Python workers, one a core, which do the reading and writing.
    memoryOverhead: 2g
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: { drop: [ALL] }
    template:
      spec:
        containers:
          - name: spark-kubernetes-executor
            resources:
              # A core may hold a copy of one Parquet, ORC or zip source, and the files it writes.
              requests: { ephemeral-storage: 20Gi }
