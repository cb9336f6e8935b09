# Hands those pods to llm-d's endpoint picker, which its own chart installs as `isoline-epp`.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: isoline
spec:
  selector:
    matchLabels: {app: isoline}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: isoline-epp
    port: {number: 9002}
    failureMode: FailOpen
