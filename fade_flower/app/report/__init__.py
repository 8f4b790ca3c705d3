"""`report.html`, for a run or a comparison. Only the server imports this."""
