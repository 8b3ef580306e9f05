"""What makes one program of several models: their names, their noise and their feeds."""
