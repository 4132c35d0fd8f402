"""The same job with other settings: remedies and layouts."""
