"""What a member's equations do: which vary, fail, call the host or pool members."""
