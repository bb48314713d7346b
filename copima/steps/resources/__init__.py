"""Step 3: the lists of each group and project, such as members, issues and pipelines."""
