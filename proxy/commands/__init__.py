"""The commands. The serving path never imports them."""
