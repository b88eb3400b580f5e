"""`solve`: backward induction for problems whose Q is in no family."""
