"""`retrofit`: a conversion and its plain control, trained alike and compared."""
