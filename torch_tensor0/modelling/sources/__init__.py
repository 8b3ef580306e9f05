"""The inputs of a program that torch makes: curves, tables, noise with memory, and jumps."""
