"""The ways to share a tree's work among workers: by rows, by votes or by columns."""
