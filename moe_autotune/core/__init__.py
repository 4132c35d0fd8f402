"""What every other part speaks of: problems, tactics, devices, number formats, records and errors."""
