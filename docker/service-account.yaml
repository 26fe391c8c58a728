# The identity of driver and executors. `icefeed aws policy CONF` prints what the IAM role needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: icefeed
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/icefeed
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: icefeed
rules:
  # The driver starts and removes its executors.
  - apiGroups: [""]
    resources: [pods, configmaps, services, persistentvolumeclaims]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: icefeed
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: icefeed }
subjects:
  - { kind: ServiceAccount, name: icefeed }
