"""Writing and verification of a bundle: a directory that runs without this project."""
