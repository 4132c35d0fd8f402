"""What runs inside an SGLang server."""
