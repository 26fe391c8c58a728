"""What a feed needs of a table, and the rules that hold on any engine."""
