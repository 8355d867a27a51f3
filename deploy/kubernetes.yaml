# Runs one host of a cryobox cluster on each node that has the label cryobox=host. Set the image and
# the values in the ConfigMap, and make the Secret. See docs/deploying.md.
apiVersion: v1
kind: Namespace
metadata:
  name: cryobox
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cryobox
  namespace: cryobox
data:
  # Each pod adds its own address and name at the end, so [cluster] must stay the last table.
  config.toml: |
    [http]
    listen = "0.0.0.0:8750"
    allow_remote = true
    # Callers must use this very name, or an IP address.
    public_url = "http://cryobox.cryobox.svc:8750"

    [cluster]
    database = "postgres://cryobox@db.example.com/cryobox"
    bucket = "s3://my-bucket/cryobox"
---
# A host is its state folder, and it takes all that its node has. So there is one on each node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cryobox
  namespace: cryobox
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cryobox
  # One at a time, so that the sandboxes of the host that stops have somewhere to go. Two pods cannot
  # share a state folder, so there is no surge.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cryobox
    spec:
      nodeSelector:
        cryobox: host
      # For nodes that are kept for sandboxes.
      tolerations:
        - key: cryobox
          operator: Exists
      # A pod that is evicted for a node's pressure gets no time to stop.
      priorityClassName: system-node-critical
      # On SIGTERM, the daemon moves its sandboxes away.
      terminationGracePeriodSeconds: 1800
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: daemon
          image: registry.example.com/cryobox:0.1.0
          command:
            - sh
            - -ec
            - |
              cat /etc/cryobox/shared/config.toml >/etc/cryobox/config.toml
              printf '\naddress = "%s:8751"\nname = "%.64s"\n' "$POD_IP" "$NODE_NAME" >>/etc/cryobox/config.toml
              # On cgroup v2, a privileged pod may see all of the node's cgroups. This keeps the
              # sandboxes in the container's, so that they count against its limit and end with it.
              export CRYOBOX_CGROUP="$(sed -n 's|^0::/||p' /proc/self/cgroup)"
              exec cryobox serve
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # PGPASSWORD, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL.
          envFrom:
            - secretRef:
                name: cryobox
          ports:
            - name: http
              containerPort: 8750
            - name: cluster
              containerPort: 8751
          # The daemon needs root, cgroups and loop devices, and isolates the sandboxes itself.
          securityContext:
            privileged: true
            runAsUser: 0
          # These are for the daemon and all of its sandboxes. It takes the limit for the host's memory.
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi
          # The daemon does not listen until its database answers.
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # It fails without a lease and during a drain, neither of which calls for a restart.
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # The Service gets a moment to stop sending calls here.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - name: state
              mountPath: /var/lib/cryobox
            - name: config
              mountPath: /etc/cryobox/shared
              readOnly: true
      volumes:
        # It holds the host's identity, and the work that the bucket does not have yet.
        - name: state
          hostPath:
            path: /var/lib/cryobox
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: cryobox
---
apiVersion: v1
kind: Service
metadata:
  name: cryobox
  namespace: cryobox
spec:
  selector:
    app.kubernetes.io/name: cryobox
  ports:
    - name: http
      port: 8750
      targetPort: http
---
# Anyone may call the API, which asks for a token. Only hosts may reach the cluster's port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cryobox
  namespace: cryobox
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: cryobox
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8750
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: cryobox
      ports:
        - port: 8751
