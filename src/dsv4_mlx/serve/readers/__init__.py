"""Each API's request as one `Conversation`, in the shape that the chat format takes.

An agent resends its whole history, so one refused message would fail every later request too.
These readers therefore refuse only what is malformed, or could not reach the model at all.
"""
