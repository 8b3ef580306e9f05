"""What a model is: its arguments, its declaration as a program, and the sources of its other inputs."""
