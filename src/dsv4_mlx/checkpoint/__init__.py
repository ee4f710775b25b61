"""Reads every file format into one parameter tree."""
