"""`tune`: a search over engines, precisions and threads, in which each stage is an ordinary recorded run."""
