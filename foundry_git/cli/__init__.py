"""Arguments, printing and exit codes. No rules live here."""
