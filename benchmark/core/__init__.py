"""Types shared by all other layers."""
