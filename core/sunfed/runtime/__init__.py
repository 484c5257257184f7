"""Forward passes without torch: ONNX graphs, the engines that run them, and exported models."""
