"""MLflow's model folders."""
