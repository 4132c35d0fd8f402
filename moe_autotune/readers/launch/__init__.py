"""The serve command in a shell script, a Kubernetes manifest or a Compose file. Nothing in them is ever run."""
