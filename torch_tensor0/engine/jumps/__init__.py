"""The part of the derivative of a mean that comes from where a payoff or a step jumps."""
