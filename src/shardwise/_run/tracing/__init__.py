"""What a call asks for: its key, its inputs, and its functions, traced and digested."""
