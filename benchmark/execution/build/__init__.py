"""Work before timing: availability checks, artifact builds and untimed validation."""
