"""Where prefixes lie, how much of each can be reused, whether that is safe, and what it costs."""
