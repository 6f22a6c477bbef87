"""The task metrics: one module for each kind of prediction. Each imports its library on first use."""
