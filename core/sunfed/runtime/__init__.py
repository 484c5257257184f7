"""Forward passes without torch: ONNX graphs, the engines that run them, and exported models."""

import os

# ONNX Runtime's own builds report to Microsoft unless this is set before their import. A node's link is metered.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
