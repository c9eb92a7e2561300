"""Commands other than `serve`. The serving path never imports them."""
