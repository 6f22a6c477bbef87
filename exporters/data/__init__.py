"""Model inputs: built-in synthetic batches, user datasets and stored examples."""
