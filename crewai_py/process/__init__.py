"""Who runs when: sequence, waves, stages, a manager, batches."""
