"""A search for requests that wait longer through the proxy than directly. See `python -m tests.search --help`.

days        a command and a day of steps, as plain data
generator   makes a day from a seed
prompts     chats with tools, thinking switched off, or a reply to go on with
scripts     turns a day's steps into the requests that its clients send
simulated   plays a script on the simulator, directly and through the proxy
miniatures  scales a day down for the rig's tiny models
speech      makes a real server say a script's replies
real        plays a script on a real server, alone and after `usher run`
bets        what a lost bet may cost a request
verdicts    compares the two arms
shrinking   makes a day that loses smaller
reports     the summary, and one day request by request

A day has tool loops, edits, asking again, Esc, Continue, titles, forks, compaction, mode switches, old sessions,
sub-agents, restarts and pauses. On some days the clients compact and stop replies as Codex, OpenCode or Claude Code
does. A wrong answer, an error or an exception is always a loss.

With `--real`, no client is an agent, sizes are scaled down, and every model gets Qwen3.5's template. A pause of 3 s or
more lasts while the proxy has something to do, and a shorter one is skipped. So the saves that follow a long idle time
are not reached.
"""
