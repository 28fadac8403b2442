# Serves the kinds of memory of every container and unit of each node as metrics. To examine one:
#   kubectl exec POD-OF-THAT-NODE -- /heaptrace why SOME-POD
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: heaptrace
spec:
  selector:
    matchLabels: {app: heaptrace}
  template:
    metadata:
      labels: {app: heaptrace}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: heaptrace
          # Push the image to your own registry, and name it here.
          image: heaptrace:0.1.0
          args: [why, --listen, "0.0.0.0:9466"]
          ports:
            - {name: metrics, containerPort: 9466}
          securityContext:
            privileged: true
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 1Gi}
