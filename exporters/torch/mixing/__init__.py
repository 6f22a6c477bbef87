"""The search for a mix of precisions."""
