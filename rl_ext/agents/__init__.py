"""SB3 agents with a smoothness regularizer and worst-case updates."""
