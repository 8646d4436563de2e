"""The version of paperlib, which each run records."""

VERSION = "0.1.0"
