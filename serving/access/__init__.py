"""Who may do what, and who has done what: callers, keys and the audit trail."""
