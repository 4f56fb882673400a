"""Carries values between workers: one small `Link` interface, and a file for each backend."""
