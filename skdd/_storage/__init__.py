"""The stored formats, which docs/formats.md describes."""
