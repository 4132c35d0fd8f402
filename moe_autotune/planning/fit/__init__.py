"""Whether a job fits: where a GPU's memory goes, the verdict, and its reasons."""
