"""The release of this project."""

VERSION = "0.4.0"
