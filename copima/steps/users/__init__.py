"""Step 2: the users that the server lists, and all others that a stored record refers to."""
