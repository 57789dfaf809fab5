"""The train job's report.html: one page, with no script and nothing to fetch."""
