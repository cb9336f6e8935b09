# Copy this to /etc/isoline/serve.yaml. Any flag of `isoline serve` may be a key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
host: 127.0.0.1
port: 8000
