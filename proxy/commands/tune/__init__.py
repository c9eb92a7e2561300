"""`usher tune`: finds the server's fastest flags for one person's work. It is a client of the server, like `bench`.

setups     the flags that may change, read from a command and written back
options    the values that are worth trying for each
work       the requests and the text that a command is judged on; `own_work` and `sample_work` supply them
ngrams     what an n-gram drafter would accept in a text
launcher   starts one server at a time
trial      times a few short turns on it; `answers` checks that it computes the same
lab        runs trials, and keeps their results and the reasons for dropping a setup
costs      turns trials into the wait for the whole work
search     races the options, one setting at a time
tuner      the whole run: search, the test of the full context, and the confirmation
report     the result, in words and as JSON
"""
