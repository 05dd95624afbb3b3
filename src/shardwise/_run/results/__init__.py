"""What a run has computed: its rows, their statistics, and how a user sees them."""
