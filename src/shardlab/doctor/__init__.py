"""What `shardlab doctor` tries on a machine. Each part is a list of tasks for `series` to run."""
