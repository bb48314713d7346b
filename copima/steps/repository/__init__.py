"""Step 4: the branches, tags, commits, tree and files of each repository."""
