"""What an author says the game is: an original, a recording, or rules."""
