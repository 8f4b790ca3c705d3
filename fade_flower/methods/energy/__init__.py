"""What a run costs in joules, and how to spend fewer. It joins the rounds as their `RoundHook`."""
