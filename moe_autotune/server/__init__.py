"""What a server is made of, whichever its engine: a model, a deployment, a kernel and their memory."""
