"""Random conversations through the proxy, with every answer compared with a cold run on a second server.

Four seeded clients, in all three dialects, echo the model's own replies. They edit, retry, branch and hang up, while
the proxy is stopped or killed, the server is killed, or the link between them is cut. Chat answers must match in their
first token's five likeliest log-probabilities. Responses and Messages give none, so their text must match, and half of
their prompts are sent again as a chat.

The 16 set-ups are a dense, a hybrid and a sliding-window model (with and without `--swa-full`), in both pool layouts,
with the RAM cache on and off.
"""
