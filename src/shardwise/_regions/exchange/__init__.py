"""What passes between members and devices, with the same bits on any layout."""
