"""Plans: writing the choices of `recommend`, measuring combinations of parts, and loading a plan for inference."""
