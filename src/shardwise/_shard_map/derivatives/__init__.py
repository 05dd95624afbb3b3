"""Rewrite a body so that its derivatives are those of one device."""
