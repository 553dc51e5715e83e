# An InferenceService picks it with `runtime: modelport`. Set the image to the one that you built.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: modelport
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, v1, grpc-v2]
  supportedModelFormats:
    - {name: triton, version: "2"}
    - {name: onnx, version: "1"}
    - {name: pytorch, version: "1"}
    - {name: sklearn, version: "1"}
    - {name: xgboost, version: "2"}
    - {name: lightgbm, version: "4"}
    - {name: huggingface, version: "1"}
  containers:
    - name: kserve-container
      image: modelport:0.1.0
      args:
        - serve
        - /mnt/models
        - --model-name={{.Name}}
        - --http-port=8080
        - --grpc-port=9000
        - --stateless
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
