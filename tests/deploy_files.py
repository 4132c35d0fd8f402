"""A Compose file and a manifest that serve with some arguments."""

import yaml

IMAGE = "vllm/vllm-openai:latest"


def compose_file(arguments):
    return yaml.safe_dump({"services": {"chat": {"image": IMAGE, "command": arguments, "ports": ["8000:8000"]}}})


def manifest(arguments):
    pod = {"containers": [{"name": "server", "image": IMAGE, "args": arguments}]}
    metadata = {"name": "chat", "namespace": "prod"}
    return yaml.safe_dump(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": {"spec": pod}}}
    )
