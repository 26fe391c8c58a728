"""HOCON in, validated and frozen settings out."""
