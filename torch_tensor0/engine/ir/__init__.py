"""Expressions, programs and their text, and the passes that rewrite a program."""
