"""What runs inside a vLLM server."""
