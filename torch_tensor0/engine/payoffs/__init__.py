"""From a payoff, written for a chunk of stored paths, to the states and the end of a program."""
