"""Builds the repos.json of the InnerSource project portal from GitLab and GitHub."""
