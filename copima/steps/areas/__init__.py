"""Step 1: finds the groups and projects in scope, and assigns each a directory."""
