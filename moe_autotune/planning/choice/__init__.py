"""What limits the choice of a job's kernel."""
