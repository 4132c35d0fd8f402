"""Code that runs inside vLLM, SGLang or transformers."""
