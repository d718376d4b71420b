"""One schema of settings, behind files, variables and flags."""
