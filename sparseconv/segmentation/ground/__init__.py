"""The ground surface, and what is made of it: the clean-up of ground labels, heights, and DTMs."""
