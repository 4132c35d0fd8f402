"""Search, measurement, workers and the journal."""
