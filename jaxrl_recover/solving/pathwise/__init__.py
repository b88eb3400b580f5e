"""`Pathwise`: gradient ascent on a policy, through simulated episodes."""
