"""The resources of step 3 that are not plain lists: shares, and the settings of groups and projects."""
